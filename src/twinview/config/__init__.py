"""The training config: its schema, its presets, and the layers that are merged into it. Nothing here imports torch."""
