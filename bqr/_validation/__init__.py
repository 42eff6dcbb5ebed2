"""Checking fits: cross-validation, simulation studies and comparison of posteriors."""
