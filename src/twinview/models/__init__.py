"""The `Encoder` module, its backbones and heads, and the functions that embed images with it."""
