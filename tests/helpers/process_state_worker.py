"""Call the library in a fresh process, and print, as JSON, the process-wide state that each call changed."""

import hashlib
import json
import logging
import os
import pickle
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # Importing it sets an environment variable and configures torch's loggers.
from helpers.heap_probe import IS_GLIBC, is_mmap_enabled
from helpers.synthetic_data import QUICK_SETTINGS
from PIL import Image, ImageFile

import twinview
from twinview.utils import cpu

LOGGER_NAMES = ("", "twinview", "torch.onnx", "torch.onnx._internal.exporter._registration")


def compute_digest(value):
    return hashlib.sha256(pickle.dumps(value)).hexdigest()


def capture_process_state():
    loggers = map(logging.getLogger, LOGGER_NAMES)
    return {
        "allocator uses mmap": IS_GLIBC and is_mmap_enabled(),
        "thread count": torch.get_num_threads(),
        "twinview threads": [thread.name for thread in threading.enumerate() if "twinview" in thread.name],
        "torch random state": compute_digest(torch.get_rng_state().tolist()),
        "NumPy random state": compute_digest(np.random.get_state()),
        "Python random state": compute_digest(random.getstate()),
        "grad mode": torch.is_grad_enabled(),
        "default dtype": torch.get_default_dtype(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "oneDNN enabled": torch.backends.mkldnn.enabled,
        "cuDNN": (torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark),
        "fp32 precision": (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "loggers": [(logger.level, logger.propagate, [*logger.handlers], [*logger.filters]) for logger in loggers],
        "logging.disable": logging.root.manager.disable,
        "Pillow limits": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "OpenMP variables": {name: value for name, value in os.environ.items() if "OMP_" in name},
        "working directory": Path.cwd(),
    }


def main(run_directory, data_directory, output_directory):
    # These make every call reserve heap and limit spin-waiting, however short the call and idle the machine.
    cpu.HEAP_RESERVATION_DELAY_SECONDS = 0
    cpu._load_monitor.get_free_core_count = lambda: 0
    calls = {
        "load": lambda: twinview.load(run_directory),
        "embed": lambda: twinview.load(run_directory).embed(data_directory),
        "pretrain": lambda: twinview.pretrain(data_directory, output_directory / "run", **QUICK_SETTINGS),
        "export": lambda: twinview.export(run_directory, output_directory / "exported"),
    }
    changes = {}
    for call_name, call in calls.items():
        initial_state = capture_process_state()
        call()
        changes[call_name] = {
            name: f"{initial_state[name]} -> {value}"
            for name, value in capture_process_state().items()
            if value != initial_state[name]
        }
    print(json.dumps(changes))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
