"""The likelihoods of the two stages, each with its mean under a Gaussian posterior."""
