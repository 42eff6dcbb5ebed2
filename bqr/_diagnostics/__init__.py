"""Findings about a fit, made from arrays and tables. One module knows the versions of ArviZ."""
