"""The Hydra launcher. The build copies plugin.py to where Hydra looks for plugins."""
