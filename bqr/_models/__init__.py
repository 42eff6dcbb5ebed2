"""The distribution model and the quantile model, each a log posterior."""
