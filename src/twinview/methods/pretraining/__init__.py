"""Self-supervised pretraining. Each method has a module of its own, and `factory` lists them."""
