"""Trainers that take sparse gradients. Each module imports its framework; this package imports none."""
