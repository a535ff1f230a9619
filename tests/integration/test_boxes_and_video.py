"""Boxes and video frames, from a command's input to its output and back."""

import numpy as np
import pandas as pd
import pytest
from helpers.box_annotations import OBJECTS, write_coco
from helpers.encoders import create_encoder
from helpers.synthetic_data import CLASS_NAMES
from helpers.videos import write_video
from PIL import Image

import twinview
from twinview.data import box_cropping
from twinview.data.boxes import BOX_COLUMNS
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing


@pytest.fixture(scope="module")
def model():
    return create_encoder(image_size=16, classes=list(CLASS_NAMES))


@pytest.fixture(params=["boxes", "video"])
def source_options(request, tmp_path):
    """The options that read tmp_path/data as six samples from three files."""
    if request.param == "boxes":
        return {"annotations": write_coco(tmp_path / "data")}
    for index in range(3):
        write_video(tmp_path / "data" / f"{index}.mp4", range(9), first_number=37 * index)
    return {"fps": 2}


def test_box_has_embedding_of_cropped_file(model, tmp_path):
    annotations = write_coco(tmp_path / "data")
    crop_paths = []
    for key, objects in OBJECTS.items():
        for _, *box in objects:
            crop_paths.append(tmp_path / f"{len(crop_paths)}.png")
            Image.open(tmp_path / "data" / "images" / f"{key}.jpg").crop(box).save(crop_paths[-1])
    actual = twinview.embed(model, tmp_path / "data", annotations=annotations)["embeddings"]
    np.testing.assert_allclose(actual, model.embed(crop_paths), atol=1e-5)


def test_each_image_is_decoded_once_for_all_its_boxes(tmp_path, monkeypatch):
    dataset = load_dataset(tmp_path, annotations=write_coco(tmp_path))
    decode_image = box_cropping.decode_image
    calls = []
    monkeypatch.setattr(box_cropping, "decode_image", lambda *arguments: calls.append(1) or decode_image(*arguments))
    assert len(load_decoded_dataset(dataset, Preprocessing(8, 8, 3), use_cache=False)) == 6
    assert len(calls) == len(OBJECTS)


@pytest.mark.parametrize(
    ("command", "suffix"), [("predict", ".csv"), ("embed", ".csv"), ("embed", ".parquet"), ("cluster", ".csv")]
)
def test_output_reads_back_as_same_samples(command, suffix, source_options, model, tmp_path):
    out = tmp_path / f"result{suffix}"
    getattr(twinview, command)(model, tmp_path / "data", out, **source_options)
    table = pd.read_csv(out) if suffix == ".csv" else pd.read_parquet(out)
    if "annotations" in source_options:
        assert table.loc[1, ["path", *BOX_COLUMNS]].tolist() == ["images/train/a.jpg", *OBJECTS["train/a"][1][1:]]
    expected = load_dataset(tmp_path / "data", **source_options)
    actual = load_dataset(out)
    assert actual.groups == expected.groups
    np.testing.assert_array_equal(model.embed(actual), model.embed(expected))


def test_picked_samples_train_classifier_with_rest_as_unlabeled(source_options, tmp_path, caplog):
    encoder = create_encoder(image_size=16)
    data = tmp_path / "data"
    if "annotations" in source_options:  # `pick` selects among samples without a label.
        data = tmp_path / "boxes.csv"
        twinview.embed(encoder, tmp_path / "data", data, **source_options)
        source_options = {}
    twinview.pick(encoder, data, tmp_path / "labels.csv", count=4, **source_options)
    table = pd.read_csv(tmp_path / "labels.csv").assign(label=list("abab"))
    table.to_csv(tmp_path / "labels.csv", index=False)
    twinview.finetune(encoder, tmp_path / "labels.csv", tmp_path / "run")
    assert "4 labels of 2 classes, and 2 unlabeled images" in caplog.text
