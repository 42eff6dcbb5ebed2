"""The pilot fit, and the calibrated model that is built on it."""
