"""What a cluster offers, and where a request fits in it.

discovery (asks Slurm; legibility vets the replies) -> inventory and accounts
    -> fitting and limits (one partition) -> placement (chooses, or explains)
"""
