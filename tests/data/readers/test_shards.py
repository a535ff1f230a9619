"""Tests of sets of archives, and of WebDataset annotations."""

import json

import pytest
from helpers.archives import create_members, decode_source, encode_image, write_archive, write_files

from twinview.data.factory import find_shards, load_dataset, load_unlabeled_dataset, source_exists
from twinview.errors import TwinviewError

SHARD_NAMES = ("train-000.tar", "train-001.tar", "val-000.tar")


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    for shard_index, shard_name in enumerate(SHARD_NAMES):
        members = {}
        for index in (2 * shard_index, 2 * shard_index + 1):
            members[f"{index}.rgb.png"] = encode_image(index)
            members[f"{index}.cls"] = f"{index % 2}\n".encode()
            record = {"label": "other", "species": "ab"[index % 2], "group": f"g{shard_index}", "path": "x", "id": 1}
            members[f"{index}.json"] = json.dumps(record).encode()
        write_archive(directory / shard_name, members)
    return write_files(directory, {"train-000.parquet": b"metadata of a download tool"})


def load_json_shard(directory, contents):
    members = create_members(*(f"{index}.png" for index in range(len(contents))))
    members |= {f"{index}.json": content for index, content in enumerate(contents)}
    return load_dataset(write_archive(directory / "a.tar", members))


@pytest.mark.parametrize("pattern", ["", "*.tar", "**/*-00?.tar", "{train-{000..001},val-000}.tar"])
def test_shards_have_class_labels_splits_and_groups(shard_directory, pattern, caplog):
    images = decode_source(shard_directory / pattern).images
    assert images.paths[1:3] == ["train-000.tar/1.rgb.png", "train-001.tar/2.rgb.png"]
    assert images.labels == ["0", "1"] * 3
    assert images.splits == ["train"] * 4 + ["val"] * 2
    assert images.groups == ["g0", "g0", "g1", "g1", "g2", "g2"]
    assert source_exists(images.source_path)
    assert not caplog.text


def test_label_column_selects_json_key(shard_directory):
    assert load_dataset(shard_directory, label_column="species").labels == ["a", "b"] * 3
    with pytest.raises(TwinviewError, match=r"'breed' is not a key .* 'species'"):
        load_dataset(shard_directory, label_column="breed")


def test_unlabeled_shards_keep_splits_and_groups(shard_directory):
    images = load_unlabeled_dataset(shard_directory, None)
    assert (images.labels[-1], images.splits[-1], images.groups[-1]) == (None, "val", "g2")


def test_json_label_is_object_key_or_bare_value(tmp_path):
    images = load_json_shard(tmp_path, [b'{"label": "cat"}', b'"dog"', b"{broken", b"{}"])
    assert images.labels == ["cat", "dog", None, None]
    assert list(images.excluded_files) == ["2.json"]


def test_json_without_label_names_its_keys(tmp_path):
    assert "'caption'" in load_json_shard(tmp_path, [b'{"caption": "a cat"}']).label_error


def test_json_without_label_keeps_directory_labels(tmp_path):
    members = create_members("cat/1.png", "dog/2.png") | {"cat/1.json": b'{"shapes": []}'}
    assert load_dataset(write_archive(tmp_path / "a.tar", members)).labels == ["cat", "dog"]


@pytest.mark.parametrize(
    "members_by_archive",
    [
        {"cat.zip": "1.png", "dog.zip": "2.png"},
        {"part-1.zip": "cat/1.png", "part-2.zip": "dog/2.png"},
        {"cat/0.tar": "1.png", "dog/0.tar": "1.png"},
    ],
)
def test_archive_names_count_as_directories(tmp_path, members_by_archive):
    for archive_name, member_name in members_by_archive.items():
        write_archive(tmp_path / archive_name, create_members(member_name))
    assert load_dataset(tmp_path).labels == ["cat", "dog"]


def test_shard_subsets_have_identifiers_of_whole_set(shard_directory):
    shards = find_shards(shard_directory / "*.tar")
    parts = [load_unlabeled_dataset(shards.select_subset([index]), None) for index in range(len(shards))]
    images = load_dataset(shard_directory / "*.tar")
    assert [path for part in parts for path in part.paths] == images.paths
    assert {part.root for part in parts} == {images.root}


def test_corrupt_shard_is_skipped_and_listed(tmp_path):
    write_archive(tmp_path / "0.tar", create_members("a.png"))
    write_files(tmp_path, {"1.tar": b"corrupt"})
    assert list(load_dataset(tmp_path).excluded_files) == ["1.tar"]
    part = load_dataset(find_shards(tmp_path).select_subset([1]))
    assert (part.paths, list(part.excluded_files)) == ([], ["1.tar"])


def test_archive_next_to_loose_images_is_not_shard(tmp_path):
    write_archive(tmp_path / "backup.zip", create_members("a.png"))
    assert load_dataset(write_files(tmp_path, create_members("IM0001"))).paths == ["IM0001"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("train-{000..002}.tar", r"names 1 missing shard, such as .*train-002\.tar"),
        ("test-*.tar", "matches no .tar"),
        ("train-{0..99999999999}.tar", "more than the limit of 200,000 shards"),
        ("train-{000.tar", "unbalanced braces"),
    ],
)
def test_invalid_pattern_is_refused(shard_directory, pattern, message):
    with pytest.raises(TwinviewError, match=message):
        load_dataset(shard_directory / pattern)
    assert not source_exists(shard_directory / pattern)


def test_list_of_shards_matches_pattern(shard_directory):
    images = decode_source([shard_directory / name for name in SHARD_NAMES]).images
    expected = load_dataset(shard_directory)
    assert (images.labels, images.splits) == (expected.labels, expected.splits)
    assert images.get_location(5) == expected.get_location(5)


def test_pattern_in_directory_with_brackets_is_expanded(tmp_path):
    write_archive(tmp_path / "photos [2020]/0.tar", create_members("a.png"))
    assert load_dataset(tmp_path / "photos [2020]/*.tar").paths == ["0.tar/a.png"]
