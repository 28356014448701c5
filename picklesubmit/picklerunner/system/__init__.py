"""Files, processes and the interpreter. Nothing here knows of sweeps."""
