"""A detached process that does on this machine what Slurm does on a cluster."""
