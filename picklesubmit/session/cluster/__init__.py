"""What a cluster offers, and where a request fits in it.

discovery (asks Slurm) -> inventory -> fitting and limits (one partition) -> placement (chooses, or explains)
"""
