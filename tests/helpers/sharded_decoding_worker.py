"""Run in each rank: decode the dataset `sys.argv[1]` while one node has no space, and print what each rank read."""

import json
import sys

import torch
from helpers.archives import PREPROCESSING

from twinview.data import decoded_dataset, parallel_decoder
from twinview.data.factory import load_dataset
from twinview.data.samples import read_samples
from twinview.distributed.process_group import init_distributed
from twinview.training.distributed_decoding import decode_across_processes


def main():
    read_names = []

    def record_reads(samples, *arguments):
        read_names.extend(sample.name.rpartition("/")[2] for sample in samples)
        return read_samples(samples, *arguments)

    parallel_decoder.read_samples = record_reads
    with init_distributed(torch.device("cpu")) as distributed:
        if not distributed.is_main_process:
            decoded_dataset.get_available_memory_bytes = lambda: 0
            decoded_dataset.try_free_space = lambda *arguments: False
        decoded = decode_across_processes(load_dataset(sys.argv[1]), PREPROCESSING, distributed)
        result = [sorted(read_names), decoded.compute_fingerprint(), decoded.skipped]
        print(json.dumps(distributed.gather_objects(result)))


if __name__ == "__main__":
    main()
