"""Tables, checks and pictures, made from a posterior."""
