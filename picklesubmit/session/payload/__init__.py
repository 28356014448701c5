"""Pickling the function and its arguments."""
