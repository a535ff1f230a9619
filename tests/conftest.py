"""Fixtures and settings that all tests share."""

import gc
import logging
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
import threadpoolctl
import torch
from helpers.synthetic_data import QUICK_SETTINGS, write_class_directories
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from hypothesis import settings

import twinview
from twinview.models import embedding, pretrained

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
GC_ALLOCATION_THRESHOLD = 50_000
AVAILABILITY_CHECKS = {
    "are_weights_available": pretrained.are_weights_available,
    "has_pretrained_weights": pretrained.has_pretrained_weights,
}


def pytest_configure(config):
    # The imported libraries hold millions of objects, which frequent collections would traverse again and again.
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    # transformers reads this on import, which test modules do before any fixture runs.
    modules_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(modules_directory.cleanup)
    os.environ["HF_MODULES_CACHE"] = modules_directory.name
    config.addinivalue_line("markers", "default_environment: run without the override that hides pretrained weights")


@pytest.fixture(scope="session", autouse=True)
def skip_disk_synchronization():
    """Do not wait for the disk after each file. Only a power failure would show the difference."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def isolate_user_directories(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache and state directories."""
    os.environ["TWINVIEW_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def limit_threads_under_xdist():
    """Give each xdist worker and its subprocesses one thread, because the other cores run tests too."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        threadpoolctl.threadpool_limits(1)
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def reset_logger(caplog):
    """Undo the CLI's logging setup, so that each test starts with the logger that a library user gets."""
    logger = logging.getLogger("twinview")
    logger.handlers = []
    logger.propagate = True
    caplog.set_level(logging.INFO, "twinview")


@pytest.fixture(scope="session", autouse=True)
def hide_pretrained_weights():
    """Act as if offline with an empty Hub cache, so that no command downloads its default baseline or student.

    The scope is the session, so that this also applies while module-scoped fixtures are set up.
    """
    with pytest.MonkeyPatch.context() as monkeypatch:
        for function_name in AVAILABILITY_CHECKS:
            monkeypatch.setattr(pretrained, function_name, lambda name: False)
        yield


@pytest.fixture(autouse=True)
def restore_default_environment(request, monkeypatch):
    """Undo `hide_pretrained_weights` for a test that is marked `default_environment`."""
    if request.node.get_closest_marker("default_environment"):
        for function_name, function in AVAILABILITY_CHECKS.items():
            monkeypatch.setattr(pretrained, function_name, function)


@pytest.fixture(scope="session")
def shared_data_directory():
    """The reference data that is kept outside the repository."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("needs the shared data directory")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def model_hub():
    """Skip the test if the Hugging Face Hub is unreachable. Any later download error is a failure."""
    if not os.environ.get("TWINVIEW_TEST_ALL"):
        try:
            hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        except LocalEntryNotFoundError:
            pytest.skip("needs the model hub")


@pytest.fixture(scope="session")
def image_formats_directory(shared_data_directory, tmp_path_factory):
    """Sample files in each supported image format."""
    directory = tmp_path_factory.mktemp("formats")
    with tarfile.open(shared_data_directory / "formats.tar") as archive:
        archive.extractall(directory, filter="data")
    return directory / "formats"


@pytest.fixture(scope="session")
def labeled_directory(tmp_path_factory):
    """A dataset of three classes, with 60 images in train/ and 30 in test/. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("labeled")
    write_class_directories(directory / "train", per_class=20, seed=0)
    write_class_directories(directory / "test", per_class=10, seed=1)
    return directory


@pytest.fixture(scope="session")
def pretrained_run_directory(labeled_directory, tmp_path_factory):
    """A finished pretraining run on `labeled_directory`. Tests must not modify it."""
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    twinview.pretrain(labeled_directory, run_directory, **QUICK_SETTINGS | {"steps": 30, "seed": 1, "device": "cpu"})
    return run_directory


@pytest.fixture
def embedded_image_counts(monkeypatch):
    """A list that receives the number of images in each inference pass of a backbone."""
    image_counts = []
    stream_backbone_features = embedding.stream_backbone_features

    def record_image_count(model, batches, image_count, *arguments):
        image_counts.append(image_count)
        return stream_backbone_features(model, batches, image_count, *arguments)

    monkeypatch.setattr(embedding, "stream_backbone_features", record_image_count)
    return image_counts
