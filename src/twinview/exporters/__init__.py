"""Exports that load without twinview. Each is staged, loaded as a user would load it, and verified."""
