"""Engines: ways to compute the posterior of a `Problem`. None knows what its terms are."""
