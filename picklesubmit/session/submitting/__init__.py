"""Preparing, writing and starting submissions. ``pipeline`` is the one way to submit."""
