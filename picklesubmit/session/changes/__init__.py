"""Telling whether what made a stored result has changed since."""
