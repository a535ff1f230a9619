"""Reading of pandas and Polars objects, and of Hugging Face datasets."""

import io

import numpy as np
import pytest
from helpers.dataset_files import list_annotations
from helpers.image_tables import create_hugging_face_dataset, encode_png, list_content_hashes
from PIL import Image
from xxhash import xxh3_64_intdigest

from twinview.data.factory import load_dataset
from twinview.data.label_format import NO_TAGS
from twinview.data.targets import parse_targets

FILES = [encode_png(seed) for seed in range(3)]
HASHES = list(map(xxh3_64_intdigest, FILES))


@pytest.fixture(params=["pandas", "polars"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.mark.parametrize(("module_name", "constructor_name"), [("pyarrow", "table"), ("polars", "LazyFrame")])
def test_arrow_table_and_lazy_frame_are_read_like_data_frame(module_name, constructor_name):
    create_table = getattr(pytest.importorskip(module_name), constructor_name)
    images = load_dataset(create_table({"image": FILES, "label": ["cat", None, "dog"]}))
    assert images.labels == ["cat", None, "dog"]
    assert list_content_hashes(images) == HASHES


def test_data_frame_of_paths_is_manifest(library):
    frame = library.DataFrame({"file": ["b.png", "a.png"], "grade": [2, None], "split": ["test", None]})
    images = load_dataset(frame, label_column="grade")
    assert list_annotations(images) == [("b.png", "2", "test", None), ("a.png", None, None, None)]


def test_data_frame_of_bytes_keeps_annotations_and_file_hashes(library):
    columns = {"photo": FILES, "labels": [["cat", "dog"], [], None], "group": [7, 7, 8]}
    images = parse_targets(load_dataset(library.DataFrame(columns))).dataset
    assert (images.labels, images.groups) == (["cat;dog", NO_TAGS, None], ["7", "7", "8"])
    assert list_content_hashes(images) == HASHES


@pytest.mark.parametrize(
    "values", [FILES, [{"bytes": content, "path": "a.png"} for content in FILES]], ids=["bytes", "dicts"]
)
def test_series_of_encoded_images_has_file_hashes(library, values):
    assert list_content_hashes(load_dataset(library.Series(values))) == HASHES


def test_data_frame_of_pil_images_has_pixel_hashes(library):
    pil_images = [Image.open(io.BytesIO(content)) for content in FILES]
    images = load_dataset(library.DataFrame({"image": pil_images, "target": [0, 1, 0]}))
    assert (list_content_hashes(images), images.labels) == (list_content_hashes(load_dataset(pil_images)), list("010"))


def test_pandas_objects_are_read_in_row_order(pandas):
    frame = pandas.DataFrame({"path": ["a.png", "b.png", "c.png"], "label": [0, 1, np.nan]}).iloc[[2, 0, 1]]
    assert load_dataset(frame["path"]).paths == ["c.png", "a.png", "b.png"]
    assert load_dataset(frame).labels == [None, "0", "1"]


def test_data_frame_prefers_paths_to_other_arrays(pandas):
    frame = pandas.DataFrame({"path": ["a.png", "b.png"], "mask": [np.zeros((4, 4)), np.ones((4, 4))]})
    assert load_dataset(frame).paths == ["a.png", "b.png"]


def test_dataset_keeps_class_names_and_file_hashes_after_selection():
    dataset = create_hugging_face_dataset(FILES, [1, -1, 0], names=("Crane", "crane")).select([2, 1, 0])
    images = load_dataset(dataset.with_format("torch"))
    assert (images.labels, list_content_hashes(images)) == (["Crane", None, "crane"], HASHES[::-1])


def test_arrow_table_of_dataset_has_class_names():
    assert load_dataset(create_hugging_face_dataset(FILES, [0, 1, 0]).data.table).labels == ["dog", "cat", "dog"]


def test_dataset_of_paths_consists_of_files(tmp_path):
    paths = [str(tmp_path / "a.png"), str(tmp_path / "b.png")]
    images = load_dataset(create_hugging_face_dataset(paths, [0, 1]))
    assert (images.paths, images.is_in_memory) == (paths, False)


def test_dataset_of_path_strings_has_label_keys_of_dicts(datasets):
    images = load_dataset(datasets.Dataset.from_dict({"image": ["a.png", "b.png"], "target": [1, 0]}))
    assert (images.paths, images.labels) == (["a.png", "b.png"], ["1", "0"])


def test_dataset_dict_gives_splits(datasets):
    splits = {
        "train": create_hugging_face_dataset(FILES[:2], [0, 1]),
        "validation": create_hugging_face_dataset(FILES[2:], [1]),
    }
    images = load_dataset(datasets.DatasetDict(splits))
    assert list_annotations(images)[1:] == [("train/1", "cat", "train", None), ("validation/0", "cat", "val", None)]
    assert list_content_hashes(images) == HASHES


def test_dataset_with_transform_is_read_through_it():
    def flip_images(batch):
        return batch | {"image": [np.asarray(image)[::-1] for image in batch["image"]]}

    images = load_dataset(create_hugging_face_dataset(FILES, [0, 1, 0]).with_transform(flip_images))
    np.testing.assert_array_equal(images.read_image(0).pixels[::-1], Image.open(io.BytesIO(FILES[0])))
    assert images.labels == ["dog", "cat", "dog"]
