"""The optimizers. A rule says what to compute, a table where the moments are, and a backend does it."""
