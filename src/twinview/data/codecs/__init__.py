"""Image decoders. `registry.decode_image` selects one by the content of the file."""
