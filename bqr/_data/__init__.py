"""Checks on columns, the training rows, and reading files."""
