"""Running on this machine, under a supervisor."""
