"""The client: writing submissions, starting them, and telling what became of each task."""
