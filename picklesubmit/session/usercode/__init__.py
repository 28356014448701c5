"""Capturing the user's code and data, and comparing them with what was stored."""
