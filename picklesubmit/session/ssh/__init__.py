"""Slurm on another host: one SSH connection, an agent at its far end, and a mirror of the folder here."""
