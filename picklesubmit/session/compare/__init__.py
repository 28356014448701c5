"""Telling whether code or arguments are the same as those that were stored."""
