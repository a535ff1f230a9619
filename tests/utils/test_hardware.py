import shutil
import subprocess
import threading
from contextlib import nullcontext

import pytest
import torch

from twinview import TwinviewError
from twinview.utils import hardware

CUDA = torch.device("cuda")


def get_cuda_kernel_settings():
    matmul = torch.backends.cuda.matmul
    return matmul.allow_tf32, matmul.fp32_precision, torch.backends.cudnn.benchmark


@pytest.fixture(params=[True, False], ids=["TF32 convolutions", "IEEE convolutions"])
def allows_tf32_convolutions(request):
    with nullcontext() if request.param else torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.mark.parametrize(
    ("cuda_version", "expected_cause"), [(None, "built without CUDA"), ("13.0", "driver does not support CUDA 13.0")]
)
def test_select_device_warns_about_unusable_gpu(monkeypatch, caplog, cuda_version, expected_cause):
    monkeypatch.setattr(hardware, "_warn_if_gpu_is_unusable", hardware._warn_if_gpu_is_unusable.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, "Example GPU\n"))
    assert hardware.select_device().type == "cpu"
    assert expected_cause in caplog.text
    assert "Example GPU" in caplog.text


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_select_device_names_invalid_argument(name):
    with pytest.raises(TwinviewError, match=f"device='{name}'"):
        hardware.select_device(name)


def test_enable_fast_cuda_kernels_follows_convolution_setting(allows_tf32_convolutions):
    with hardware.enable_fast_cuda_kernels(CUDA, autotune=True):
        assert torch.backends.cuda.matmul.allow_tf32 == allows_tf32_convolutions
        assert torch.backends.cudnn.benchmark


def test_enable_fast_cuda_kernels_restores_settings(allows_tf32_convolutions):
    initial_settings = get_cuda_kernel_settings()
    with hardware.enable_fast_cuda_kernels(CUDA, autotune=True):
        pass
    assert get_cuda_kernel_settings() == initial_settings


def test_disable_tf32_convolutions_restores_setting_after_overlapping_threads():
    expected = torch.backends.cudnn.conv.fp32_precision
    has_entered = threading.Event()
    has_exited = threading.Event()

    def enter_second_and_exit_last():
        with hardware.disable_tf32_convolutions():
            has_entered.set()
            has_exited.wait()

    thread = threading.Thread(target=enter_second_and_exit_last)
    with hardware.disable_tf32_convolutions():
        thread.start()
        has_entered.wait(0.1)  # It times out if the second thread is blocked, as it should be.
    has_exited.set()
    thread.join()
    assert torch.backends.cudnn.conv.fp32_precision == expected
