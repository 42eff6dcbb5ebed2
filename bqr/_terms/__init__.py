"""The formula, and its terms with their kernels, bases and priors."""
