"""Showing a sweep to a person: progress, HTML, tables and plots."""
