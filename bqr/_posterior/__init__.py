"""The posterior of the curves: rows in, means or draws out."""
