"""Running many tasks in one element. Start reading at ``packer.py``."""
