"""What a cluster offers, and where a request fits in it.

discovery (asks Slurm) -> inventory -> fitting (one partition; pure) -> placement (chooses, or explains)
"""
