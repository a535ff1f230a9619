"""Process groups, synchronized batch normalization, and the launcher for multi-process training."""
