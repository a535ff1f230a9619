"""Classifiers on frozen features, with their calibration and accuracy estimates."""
