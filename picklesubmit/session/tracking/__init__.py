"""Knowing each task's state, from the folder and from what the back end says."""
