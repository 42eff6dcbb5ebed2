"""Plots of arrays and tables. Each takes `ax` and returns it."""
