"""examples/ray_data.py gives the labels of `predict`."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pyarrow.parquet
import pytest
from helpers.predictors import create_predictor
from helpers.processes import TESTS_DIRECTORY, TIMEOUT_SECONDS, create_environment
from helpers.synthetic_data import write_smooth_images

import twinview
from twinview.checkpoint.serialization import save_encoder


@pytest.mark.skipif(find_spec("ray") is None or os.cpu_count() < 2, reason="needs Ray and two cores")
def test_ray_example_matches_predict(tmp_path):
    images = write_smooth_images(tmp_path / "images", 8)
    classifier = create_predictor(images=images)
    save_encoder(classifier, tmp_path / "model.safetensors")
    (images / "broken.png").write_bytes(b"not an image")
    command = [sys.executable, TESTS_DIRECTORY.parent / "examples" / "ray_data.py", tmp_path / "model.safetensors"]
    # At Ray's default priority, its workers would get almost no CPU time while other tests run.
    environment = create_environment() | {"RAY_worker_niceness": "0"}
    process = subprocess.run(
        [*command, images, tmp_path / "out"], env=environment, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr.decode()
    table = pyarrow.parquet.read_table(tmp_path / "out").sort_by("path").to_pydict()
    assert table["label"] == [*twinview.predict(classifier, images)["labels"], ""]
    assert "not an image" in table["error"][-1]
