"""Capturing what the script has set up. The node's side is picklerunner/script_state/."""
