"""Finding the user's code, reading it, and freezing it for the nodes."""
