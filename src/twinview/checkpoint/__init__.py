"""Run directories, model files and checkpoints: their format, and how they are written and loaded."""
