"""The training loop and its components, and the session that connects it to a run directory."""
