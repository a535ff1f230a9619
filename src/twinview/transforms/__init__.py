"""Batched data augmentation.

`parameters.sample_view_parameters` samples all random values on the host, and `multi_view.generate_views` applies
them on the device.
"""
