"""Measure encoders and classifiers on labeled data: splits, leakage checks, baselines and accuracy reports."""
