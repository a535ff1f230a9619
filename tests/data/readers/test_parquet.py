"""Reading of Parquet files that hold images or list their paths."""

import sys

import numpy as np
import pytest
from helpers.dataset_files import create_files, write_manifest
from helpers.image_tables import create_hugging_face_dataset, encode_png, list_content_hashes
from xxhash import xxh3_64_intdigest

import twinview
from twinview import TwinviewError
from twinview.data import parquet_images
from twinview.data.factory import find_shards, load_dataset
from twinview.data.label_format import NO_TAGS
from twinview.data.targets import parse_targets

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

FILES = [encode_png(seed) for seed in range(6)]
HASHES = list(map(xxh3_64_intdigest, FILES))


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table(columns), path, **options)
    return path


@pytest.fixture
def repository(tmp_path):
    """A Hugging Face repository, whose two files number the classes differently."""
    create_files(tmp_path, "README.md", "data/.keep")
    create_hugging_face_dataset(FILES[:4], [1, 0, -1, 1]).to_parquet(tmp_path / "data/train-00000-of-00001.parquet", 3)
    test_dataset = create_hugging_face_dataset(FILES[4:], [0, 1], names=("cat", "dog"))
    test_dataset.to_parquet(tmp_path / "data/validation-00000-of-00001.parquet")
    return tmp_path


@pytest.mark.parametrize("source", ["{}", "{}/data/*.parquet", "file://{}/data"])
def test_read_parquet_gives_class_names_splits_and_file_hashes(repository, source):
    images = load_dataset(source.format(repository.as_posix()))
    assert images.labels == ["cat", "dog", None, "cat", "cat", "dog"]
    assert images.splits == ["train"] * 4 + ["val"] * 2
    assert list_content_hashes(images) == HASHES


def test_read_parquet_gives_single_file_no_split(repository):
    assert load_dataset(repository / "data/validation-00000-of-00001.parquet").splits == [None, None]


def test_read_parquet_does_not_train_on_unknown_split(repository, caplog):
    (repository / "data/validation-00000-of-00001.parquet").rename(repository / "data/query-00000-of-00001.parquet")
    images = load_dataset(repository)
    assert (images.labels[:2], images.splits[:2]) == ([None, None], ["unlabeled", "unlabeled"])
    assert "'data/query-00000-of-00001.parquet'" in caplog.text


def test_read_parquet_reads_list_of_class_labels_as_tags(tmp_path):
    create_hugging_face_dataset(FILES[:3], [[0], [], None]).to_parquet(tmp_path / "tags.parquet")
    assert parse_targets(load_dataset(tmp_path / "tags.parquet")).dataset.labels == ["dog", NO_TAGS, None]


def test_read_parquet_follows_path_of_row_without_bytes(tmp_path):
    (tmp_path / "b.png").write_bytes(FILES[1])
    cells = [{"bytes": FILES[0], "path": "a.png"}, {"bytes": None, "path": "b.png"}, None]
    images = load_dataset(write_parquet(tmp_path / "mixed.parquet", {"photo": cells}))
    assert images.paths[1] == "b.png"
    assert list_content_hashes(images) == [*HASHES[:2], "the column 'photo' has no image in this row"]


def test_read_parquet_selects_among_image_columns(tmp_path):
    path = write_parquet(tmp_path / "pairs.parquet", {"left eye": FILES[:2], "right": FILES[2:4], "y": [0.5, 2.0]})
    with pytest.raises(TwinviewError, match=r"'left eye', 'right' holds the image.*`path_column`"):
        load_dataset(path)
    images = load_dataset(path, path_column="left eye")
    assert (list_content_hashes(images), images.labels) == (HASHES[:2], ["0.5", "2.0"])


def test_read_parquet_lists_corrupt_file(repository):
    (repository / "data/test-00000-of-00001.parquet").write_bytes(b"PAR1 truncated")
    images = load_dataset(repository)
    assert (len(images), list(images.excluded_files)) == (6, ["data/test-00000-of-00001.parquet"])
    assert len(load_dataset(find_shards(repository).select_subset([0]))) == 0
    with pytest.raises(TwinviewError, match=r"00001\.parquet is not a readable Parquet file"):
        load_dataset(repository / "data/test-00000-of-00001.parquet")


def test_read_parquet_rows_skips_only_corrupt_row_group(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"image": FILES}, row_group_size=2, use_dictionary=False)
    offset = parquet.read_metadata(path).row_group(1).column(0).data_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:offset] + b"\xff" * 16 + content[offset + 16 :])
    results = list_content_hashes(load_dataset(path))
    assert results[:2] + results[4:] == HASHES[:2] + HASHES[4:]
    assert all("row group is corrupt" in result for result in results[2:4])


def test_read_parquet_rows_accepts_any_order(tmp_path):
    images = load_dataset(write_parquet(tmp_path / "a.parquet", {"image": FILES}, row_group_size=4))
    rng = np.random.default_rng(0)
    for indices in rng.integers(0, len(FILES), (10, 5)):
        assert list_content_hashes(images.select_subset(indices)) == [HASHES[index] for index in indices]


def test_read_parquet_rows_passes_over_row_group_once(tmp_path, monkeypatch):
    images = load_dataset(write_parquet(tmp_path / "a.parquet", {"image": FILES}))
    cursors = []
    cursor_class = parquet_images._RowGroupCursor
    monkeypatch.setattr(parquet_images, "_RowGroupCursor", lambda *args: cursors.append(args) or cursor_class(*args))
    assert [list_content_hashes(images.select_subset([index]))[0] for index in range(len(FILES))] == HASHES
    assert len(cursors) == 1


def test_row_identifier_reads_back_from_manifest(repository):
    path = write_manifest(repository / "labels.csv", ["path"], [[load_dataset(repository).paths[3]]])
    assert list_content_hashes(load_dataset(path)) == [HASHES[3]]


def test_metadata_parquet_labels_directory(tmp_path):
    create_files(tmp_path, "a.png", "b.png")
    write_parquet(tmp_path / "metadata.parquet", {"file_name": ["b.png", "a.png"], "label": [2, None]})
    assert load_dataset(tmp_path).labels == [None, "2"]


def test_read_parquet_names_missing_extra(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a.parquet", {"image": FILES})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(TwinviewError, match='requires the "parquet" extra'):
        load_dataset(path)


def test_embed_of_parquet_equals_files_and_reads_back(repository, pretrained_run_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for index, content in enumerate(FILES):
        (directory / f"{index}.png").write_bytes(content)
    expected = twinview.embed(pretrained_run_directory, directory)["embeddings"]
    output_path = tmp_path_factory.mktemp("results") / "embeddings.parquet"
    twinview.embed(pretrained_run_directory, repository, output_path)
    # Each file is embedded in batches of its own, whose size changes the rounding.
    np.testing.assert_allclose(parquet.read_table(output_path)["embedding"].to_pylist(), expected, atol=1e-5)
    assert list_content_hashes(load_dataset(output_path)) == HASHES
