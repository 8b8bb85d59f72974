"""Hides from all other code that rows lag: a table guards itself, and the views of its memory."""
