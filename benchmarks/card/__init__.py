"""Checks and times sparsewise on one GPU. Nothing here may import the course, which needs more packages."""
