"""From a formula and a table to features and a prior."""
