"""Kernels, bases, the prior over a design's weights, and the learning of its hyperparameters."""
