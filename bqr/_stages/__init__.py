"""The two stages of a fit, and how they are joined."""
