"""Adaptation: contrastive training of a small adapter on the cached features of a frozen, pretrained backbone."""
