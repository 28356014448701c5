"""Tasks among a task's arguments: finding them, and keeping their arguments for the later table."""
