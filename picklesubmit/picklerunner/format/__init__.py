"""What the scripts, the node and the client agree on. docs/folder-format.md describes it."""
