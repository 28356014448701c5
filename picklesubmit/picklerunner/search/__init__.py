"""A search on the node: each task chooses its arguments from what the other tasks have found."""
