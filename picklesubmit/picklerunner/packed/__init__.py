"""Running many tasks in one element. ``packer.py`` is the way in."""
