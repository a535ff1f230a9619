"""A script that trains the networks on which oneDNN's AVX2 kernels crash without the guard."""

import sys
from pathlib import Path

import torch
from helpers.synthetic_data import QUICK_SETTINGS
from torch import nn

import twinview


def train_affected_networks(data_directory, output_directory):
    """Train RepVGG, and custom networks whose strided 1x1 convolution has fewer than eight input channels."""
    settings = QUICK_SETTINGS | {"width": 1, "image_size": 32, "steps": 2, "batch_size": 4, "device": "cpu"}
    twinview.pretrain(data_directory, output_directory / "repvgg", encoder="repvgg_a0", **settings)
    for channel_count in (1, 6, 7):
        network = nn.Sequential(nn.Conv2d(3, channel_count, 3, padding=1), nn.Conv2d(channel_count, 48, 1, stride=2))
        network.to(memory_format=torch.channels_last)
        twinview.pretrain(data_directory, output_directory / str(channel_count), encoder=network, **settings)


if __name__ == "__main__":
    train_affected_networks(*map(Path, sys.argv[1:]))
