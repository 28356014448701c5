"""Running on the Slurm of another host, through a mirror of the folder."""
