"""Typed keywords in, one checked and frozen request out. Nothing here calls Slurm or writes a file.

keywords and flags -> layers.normalise (each value alone) -> layers.merge -> request.build (values together)
"""
