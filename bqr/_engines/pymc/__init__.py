"""The engines and the readable model that use PyMC. Nothing else imports it."""
