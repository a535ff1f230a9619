"""Image datasets: listing images with their labels, decoding them, and writing per-image results."""
