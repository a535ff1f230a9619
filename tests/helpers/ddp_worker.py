"""One process of a compiled DDP run. Rank 0 prints the number of gradient buckets that it reduced."""

import os
import sys
from pathlib import Path

import torch
from helpers.training_runs import STABLE_LR, pretrain_and_read_losses

from twinview.distributed import collectives
from twinview.training import train_step, trainer


def main(data_directory, output_directory, device):
    bucket_indices = []
    sum_gradient_bucket = collectives.sum_gradient_bucket

    def record_bucket(state, bucket):
        bucket_indices.append(bucket.index())
        return sum_gradient_bucket(state, bucket)

    collectives.sum_gradient_bucket = record_bucket
    train_step.ACCELERATED_DEVICE_TYPES = ("cpu", "cuda")
    trainer.MIN_SECONDS_FOR_COMPILATION = 0
    if device == "cpu":
        # Tracing and AOTAutograd see the collectives. Only code generation, which is slow, is omitted.
        compile_function = torch.compile
        torch.compile = lambda function, **_: compile_function(function, backend="aot_eager", dynamic=False)
    else:
        torch.distributed.init_process_group("gloo")  # NCCL rejects two processes on one GPU.
    pretrain_and_read_losses(data_directory, Path(output_directory), lr=STABLE_LR, device=device)
    if os.environ["RANK"] == "0":
        print(len(bucket_indices))


if __name__ == "__main__":
    main(*sys.argv[1:])
