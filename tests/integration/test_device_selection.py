"""How the device affects a model and the messages of a run."""

import torch
from helpers.training_runs import pretrain_and_read_losses

import twinview
from twinview.models.encoder import Encoder


def test_encoder_uses_channels_last_on_cpu(pretrained_run_directory):
    standardized = twinview.load(pretrained_run_directory).standardize(torch.rand(2, 3, 16, 16))
    assert standardized.is_contiguous(memory_format=torch.channels_last)


def test_encoder_avoids_channels_last_on_mps(pretrained_run_directory, monkeypatch):
    encoder = twinview.load(pretrained_run_directory)
    monkeypatch.setattr(Encoder, "device", torch.device("mps"))
    backbone = encoder.to("cpu").backbone
    assert backbone.blocks(backbone.conv_stem(encoder.standardize(torch.rand(2, 3, 16, 16)))).is_contiguous()


def test_pretrain_logs_device_and_precision(labeled_directory, tmp_path, caplog):
    pretrain_and_read_losses(labeled_directory, tmp_path)
    assert "Using fp32 on the CPU" in caplog.text
