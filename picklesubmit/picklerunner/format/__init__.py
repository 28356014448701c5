"""What the scripts, the node and the client agree on. docs/internals/folder-format.md describes it."""
