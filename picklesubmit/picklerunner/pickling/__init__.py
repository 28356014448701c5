"""Turning objects into bytes and back. Start reading at ``pickles.py``."""
