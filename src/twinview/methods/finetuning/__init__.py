"""Supervised training: `finetune`, the SGD linear probes and the supervised baselines of the experiments."""
