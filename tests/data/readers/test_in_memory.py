"""Reading of lists, arrays and map-style datasets."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from helpers.synthetic_data import create_smooth_image, write_image

from twinview import TwinviewError
from twinview.data.factory import load_dataset

IMAGE = create_smooth_image()


class FakeHuggingFaceDataset(list):
    """A list of dicts that declares class names for the key "fine", as `datasets.ClassLabel` does."""

    @property
    def features(self):
        return {"fine": SimpleNamespace(names=["dog", "cat"])}


@pytest.fixture
def hugging_face_dataset():
    return FakeHuggingFaceDataset({"image": IMAGE, "fine": label} for label in (1, 0, -1))


@pytest.fixture
def torchvision_dataset(tmp_path):
    for class_name in ("cat", "dog"):
        write_image(tmp_path / class_name / "1.png", IMAGE)
    return torchvision.datasets.ImageFolder(tmp_path)


@pytest.mark.parametrize(("data", "expected"), [(["a.png"], False), ([IMAGE], True)], ids=["paths", "arrays"])
def test_list_is_in_memory_unless_it_holds_paths(data, expected):
    assert load_dataset(data).is_in_memory is expected


@pytest.mark.parametrize(
    ("data", "pattern"),
    [([], "list of images is empty"), ({"image": IMAGE}, "type dict"), (iter([IMAGE]), "type list_iterator")],
    ids=["empty", "dict", "iterator"],
)
def test_unsupported_object_is_rejected_with_its_type(data, pattern):
    with pytest.raises(TwinviewError, match=pattern):
        load_dataset(data)


def test_array_with_ambiguous_channel_axis_is_rejected():
    with pytest.raises(TwinviewError, match=r"shape \(3, 32, 32\) is ambiguous"):
        load_dataset(np.zeros((3, 32, 32), np.uint8))


def test_dataset_labels_use_hugging_face_class_names(hugging_face_dataset):
    assert load_dataset(hugging_face_dataset, label_column="fine").labels == ["cat", "dog", None]


def test_dataset_with_unrecognized_key_requires_label_column(hugging_face_dataset):
    with pytest.raises(TwinviewError, match=r"'fine'.*`label_column`"):
        load_dataset(hugging_face_dataset).select_labeled_images()


@pytest.mark.parametrize("parameter", ["path_column", "label_column"])
def test_dataset_without_named_key_is_rejected(hugging_face_dataset, parameter):
    with pytest.raises(TwinviewError, match=f"{parameter}='coarse'.*'image', 'fine'"):
        load_dataset(hugging_face_dataset, **{parameter: "coarse"})


def test_dataset_labels_use_torchvision_class_names(torchvision_dataset):
    assert load_dataset(torch.utils.data.Subset(torchvision_dataset, [1, 0])).labels == ["dog", "cat"]


def test_dataset_labels_ignore_class_names_after_target_transform(torchvision_dataset):
    torchvision_dataset.target_transform = lambda target: 1 - target
    assert load_dataset(torchvision_dataset).labels == ["1", "0"]


def test_dataset_labels_convert_scalar_tensors():
    dataset = torch.utils.data.TensorDataset(torch.zeros(3, 3, 8, 8), torch.arange(3))
    assert load_dataset(dataset).labels == ["0", "1", "2"]


def test_dataset_label_minus_one_means_unlabeled():
    assert load_dataset([(IMAGE, label) for label in (0, 1, -1)]).labels == ["0", "1", None]


def test_dataset_with_several_labels_per_image_is_rejected():
    images = load_dataset([{"image": IMAGE, "labels": tags} for tags in ([0], [0, 1])])
    with pytest.raises(TwinviewError, match=r"row 1.*several labels"):
        images.select_labeled_images()
