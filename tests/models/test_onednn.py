"""The guard against oneDNN's crash. It needs a subprocess, because oneDNN selects its instruction set on start-up."""

from helpers.processes import create_environment, run_helper_module


def test_strided_pointwise_convolutions_train_with_avx2(labeled_directory, tmp_path):
    environment = create_environment() | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    run_helper_module("strided_pointwise_training", labeled_directory / "test", tmp_path, environment=environment)
