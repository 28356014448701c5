"""What runs on the node, and the on-disk format that the node and the client share.

Only the standard library and cloudpickle may be imported here, and siblings by relative imports.
"""
