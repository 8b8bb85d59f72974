"""Lookups with sparse gradients, and the layers around them."""
