"""Backbones, which map standardized images of shape (B, C, H, W) to features of shape (B, D).

To add a type of backbone, subclass `base.BackboneBuilder` and list the subclass in `registry`.
"""
