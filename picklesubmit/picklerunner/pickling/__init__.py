"""Turning objects into bytes and back. ``pickles.py`` is the way in."""
