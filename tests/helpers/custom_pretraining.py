"""Pretraining with a custom backbone, augmentation and loss. As a program, this is one process of a distributed run."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import twinview

CUSTOM_RUN_SETTINGS = {"steps": 8, "batch_size": 15, "precision": "fp32", "device": "cpu", "report": False}


class FixedSizeBackbone(nn.Module):
    """A backbone that accepts only contiguous inputs of 24 px."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.linear = nn.Linear(8 * 12 * 12, 16)

    def forward(self, images):
        return self.linear(self.features(images).view(images.shape[0], -1))


def augment_in_place(images):
    """Modify the input, and draw from the global generators of `random`, NumPy and torch."""
    images *= random.uniform(0.8, 1.2) * np.random.uniform(0.8, 1.2)
    return images.roll(int(torch.randint(8, ())), 3) + 0.05 * torch.randn_like(images)


def compute_barlow_twins_loss(first_projections, second_projections, off_diagonal_weight=0.01):
    correlation = first_projections.T @ second_projections / len(first_projections)
    return (correlation.diagonal() - 1).square().sum() + off_diagonal_weight * correlation.triu(1).square().sum()


def pretrain_with_custom_components(data, output_directory, **overrides):
    """Pretrain with all three custom components, except where `overrides` replace them."""
    components = {"encoder": FixedSizeBackbone(), "augment": augment_in_place, "loss": compute_barlow_twins_loss}
    return twinview.pretrain(data, output_directory, **CUSTOM_RUN_SETTINGS | components | overrides)


def main():
    data, output_directory = sys.argv[1:]
    # Each rank starts from different weights, so the result is right only if the main process's are broadcast.
    pretrain_with_custom_components(data, output_directory, encoder=FixedSizeBackbone(seed=int(os.environ["RANK"])))
    # A leftover thread of the process group aborts about one exit in ten.
    thread_names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in thread_names if "gloo" in name]


if __name__ == "__main__":
    main()
