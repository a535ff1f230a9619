"""The objectives that the trainer can minimize. Each is a subclass of `base.Objective` in its own module."""
