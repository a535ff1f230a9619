"""Readers that list a directory, a manifest, a named dataset or a Python object as an `ImageDataset`."""
