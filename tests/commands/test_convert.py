"""The `convert` command."""

import numpy as np
import pytest
from helpers.dataset_files import create_files, load_manifest_text

import twinview
from twinview.data.factory import load_dataset
from twinview.data.label_format import NO_TAGS
from twinview.data.targets import parse_targets

MANIFEST = "path,cat,dog,split,group\na.png,1,1,train,p1\nb.png,0,0,test,p2\nc.png,,,train,p1\n"


def test_convert_keeps_manifest_through_label_studio_tasks(tmp_path):
    original = load_manifest_text(create_files(tmp_path, "a.png", "b.png", "c.png"), MANIFEST)
    result = twinview.convert(tmp_path / "manifest.csv", tmp_path / "tasks.json")
    assert (result["task"], result["images"], result["labeled"]) == ("multi-label", 3, 2)
    twinview.convert(tmp_path / "tasks.json", tmp_path / "restored.csv")
    restored = parse_targets(load_dataset(tmp_path / "restored.csv")).dataset
    assert restored.labels == ["cat;dog", NO_TAGS, None]
    assert (restored.paths, restored.splits, restored.groups) == (original.paths, original.splits, original.groups)


def test_convert_does_not_turn_predictions_into_ground_truth(tmp_path):
    load_manifest_text(create_files(tmp_path, "a.png"), "path,label,confidence,unfamiliar\na.png,cat,0.9,false\n")
    twinview.convert(tmp_path / "manifest.csv", tmp_path / "tasks.json")
    assert load_dataset(tmp_path / "tasks.json").labels == [None]


def test_convert_rejects_images_in_memory(tmp_path):
    with pytest.raises(twinview.TwinviewError, match="holds its images in memory"):
        twinview.convert([np.zeros((8, 8), np.uint8)], tmp_path / "labels.csv")
