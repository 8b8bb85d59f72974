"""Owning, summing and clipping sparse gradients."""
