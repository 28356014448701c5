"""The local back end: a detached supervisor does on this machine what Slurm does on a cluster."""
