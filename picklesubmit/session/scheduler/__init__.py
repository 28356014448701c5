"""Asking Slurm about its queue and its cluster, and reading its replies."""
