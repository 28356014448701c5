"""Running commands, on this machine or over SSH."""
