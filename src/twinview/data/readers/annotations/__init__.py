"""Readers of bounding box annotations, which make each box one sample."""
