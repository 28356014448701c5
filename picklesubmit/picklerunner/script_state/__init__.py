"""Giving a task what its script had set up. The client's side is session/script_state/."""
