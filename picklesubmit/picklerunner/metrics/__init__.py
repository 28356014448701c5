"""Storing a task's reports, and deciding whether it is pruned."""
