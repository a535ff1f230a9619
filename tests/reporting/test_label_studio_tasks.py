"""Writing of Label Studio's tasks and labeling config."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers.dataset_files import create_files

from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.data.label_format import NO_TAGS
from twinview.data.targets import parse_targets
from twinview.reporting.label_studio_tasks import write_label_studio_tasks
from twinview.utils.output_file import OutputFile


@pytest.fixture
def dataset(tmp_path):
    """Two files that a browser shows, and an array that it does not."""
    directory = create_files(tmp_path / "images", "a&b #1.png", "é.jpg")
    np.save(directory / "z.npy", np.arange(600, dtype=np.uint16).reshape(20, 30))
    return replace(load_dataset(directory), splits=["train", "test", None], groups=["p1", "p2", None])


@pytest.fixture
def output(tmp_path):
    return OutputFile(tmp_path / "tasks.json")


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("single-label", ["<cat>", None, "$5"]),
        ("multi-label", ["hot dog", None, NO_TAGS]),
        ("regression", ["-1", None, "2.5"]),
    ],
)
def test_tasks_read_back_from_another_directory(tmp_path_factory, dataset, output, task, labels):
    write_label_studio_tasks(output, replace(dataset, labels=labels, task=task), task, [])
    export_path = output.path.rename(tmp_path_factory.mktemp("downloads") / "export.json")
    images = parse_targets(load_dataset(export_path)).dataset
    assert (images.task, images.labels, images.splits, images.groups) == (task, labels, dataset.splits, dataset.groups)
    assert list(map(images.get_location, range(3))) == list(map(dataset.get_location, range(3)))
    assert images.picked_from == dataset.source_path


def test_config_declares_names_that_tasks_use(dataset, output):
    dataset = replace(dataset, labels=["$5;<cat>", None, None], task="multi-label")
    config = ElementTree.parse(write_label_studio_tasks(output, dataset, "multi-label", ["dog"]))
    first_task, *_ = json.loads(output.path.read_text())
    (result,) = first_task["annotations"][0]["result"]
    assert config.find("Choices").attrib == {
        "name": result["from_name"],
        "toName": result["to_name"],
        "choice": "multiple",
    }
    assert [choice.get("alias") or choice.get("value") for choice in config.iter("Choice")] == ["dog", "$5", "<cat>"]
    assert first_task["data"][config.find("Image").get("value")[1:]] == "/data/local-files/?d=images/a%26b%20%231.png"


def test_predictions_are_not_written_as_annotations(dataset, output):
    write_label_studio_tasks(output, dataset, "single-label", ["cat"], [("cat", np.float32(0.5))] * 3)
    assert [task["predictions"][0]["score"] for task in json.loads(output.path.read_text())] == [0.5] * 3
    assert load_dataset(output.path).labels == [None] * 3


def test_config_does_not_replace_user_file(tmp_path, dataset, output):
    create_files(tmp_path, "tasks.xml")
    with pytest.raises(TwinviewError, match=r"tasks\.xml"):
        write_label_studio_tasks(output, dataset, "regression", [])
    assert not output.path.exists()
