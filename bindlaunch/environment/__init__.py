"""A rank's variables, from one ordered list of pure providers."""
