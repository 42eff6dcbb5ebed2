"""Allowing for rows that are dependent or have sampling weights."""
