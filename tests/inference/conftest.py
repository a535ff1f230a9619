import shutil
import tarfile

import pytest
from helpers.predictors import create_predictor
from helpers.synthetic_data import write_smooth_images

from twinview.inference import job, part_computation, shards

IMAGE_COUNT = 20
IMAGES_PER_SHARD = 7


@pytest.fixture(autouse=True)
def use_small_parts(monkeypatch):
    """Divide 20 images into 5 parts, and a shard of 7 into 2."""
    monkeypatch.setattr(shards, "MIN_PART_SIZE", 4)
    monkeypatch.setattr(part_computation, "MAX_PART_SIZE", 4)


@pytest.fixture(scope="package")
def source_directory(tmp_path_factory):
    return write_smooth_images(tmp_path_factory.mktemp("inference"), IMAGE_COUNT)


@pytest.fixture(scope="package")
def classifier(source_directory):
    return create_predictor(images=source_directory)


@pytest.fixture
def image_directory(source_directory, tmp_path):
    """Twenty images, of which 005.png is unreadable."""
    directory = shutil.copytree(source_directory, tmp_path / "images")
    (directory / "005.png").write_bytes(b"not an image")
    return directory


@pytest.fixture
def shard_pattern(image_directory, tmp_path):
    """The same images in three tar files."""
    paths = sorted(image_directory.iterdir())
    (tmp_path / "shards").mkdir()
    for index, start in enumerate(range(0, IMAGE_COUNT, IMAGES_PER_SHARD)):
        with tarfile.open(tmp_path / "shards" / f"{index}.tar", "w") as archive:
            for path in paths[start : start + IMAGES_PER_SHARD]:
                archive.add(path, path.name)
    return str(tmp_path / "shards" / "*.tar")


@pytest.fixture
def computed_parts(monkeypatch):
    """A list that receives the key of each part that is computed."""
    keys = []
    compute_part = job.compute_part

    def record_key(computation, summary, *arguments):
        keys.append(summary.key)
        return compute_part(computation, summary, *arguments)

    monkeypatch.setattr(job, "compute_part", record_key)
    return keys
