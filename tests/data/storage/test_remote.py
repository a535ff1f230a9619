"""Tests of URLs, against an HTTP server on loopback."""

import base64
import traceback
import zipfile
from collections import Counter
from contextlib import suppress

import fsspec
import numpy as np
import pandas as pd
import pytest
from helpers.archives import assert_same_images, create_members, decode_source, write_archive, write_files
from helpers.servers import FileHandler, run_server
from helpers.synthetic_data import QUICK_SETTINGS
from helpers.videos import write_video

import twinview
from twinview.data import decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.samples import select_existing_identifiers
from twinview.data.storage import remote, urls
from twinview.data.storage.file_cache import FILE_SUFFIX, LIMIT_VARIABLE
from twinview.data.storage.files import StorageError
from twinview.data.storage.locations import parse_location

MEMBERS = create_members(*(f"{label}/{index}.png" for label in ("cat", "wild dog") for index in range(10)))
SECRET = "hunter2"
SMALL_BLOCK_BYTES = 5000


@pytest.fixture(scope="module")
def served_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    write_files(directory / "images", MEMBERS)
    for filename in ("a.zip", "a.tar", "a.tar.gz"):
        write_archive(directory / filename, MEMBERS, zipfile.ZIP_STORED)
    for index, members in enumerate((list(MEMBERS.items())[:7], list(MEMBERS.items())[7:])):
        write_archive(directory / f"shards/part-{index}.tar", members)
    labels = [name.partition("/")[0] for name in MEMBERS]
    pd.DataFrame({"image": list(MEMBERS.values()), "label": labels}).to_parquet(directory / "a.parquet")
    write_video(directory / "clip.mp4", range(20))
    rows = "".join(f"images/{name},{name.partition('/')[0]}\n" for name in MEMBERS)
    return write_files(directory, {"labels.csv": f"path,label\n{rows}".encode()})


@pytest.fixture
def server(served_directory, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", SMALL_BLOCK_BYTES)
    with run_server(FileHandler, directory=served_directory) as server:
        yield server


@pytest.fixture
def expected(served_directory):
    return decode_source(served_directory / "images", use_cache=False)


def count_downloaded_bytes(server):
    byte_counts = Counter()
    for path, size in server.downloads:
        byte_counts[path] += size
    return byte_counts


@pytest.mark.parametrize(
    "path", ["images", "labels.csv", "a.zip", "a.tar", "a.tar.gz", "shards", "shards/part-{0..1}.tar", "shards/*.tar"]
)
def test_url_matches_local_directory(server, expected, path):
    assert_same_images(decode_source(f"{server.url}/{path}"), expected)


def test_server_without_ranges_sends_archive_once(server, expected):
    server.supports_ranges = False
    assert_same_images(decode_source(f"{server.url}/a.zip"), expected)
    assert len(server.downloads) == 1


def test_command_downloads_each_byte_once(server, served_directory, pretrained_run_directory, tmp_path):
    twinview.pick(pretrained_run_directory, f"{server.url}/a.tar", count=3, out=tmp_path / "page.html", device="cpu")
    assert count_downloaded_bytes(server) == {"/a.tar": (served_directory / "a.tar").stat().st_size}


def test_missing_url_in_manifest_is_skipped_and_listed(server, tmp_path):
    paths = [f"{server.url}/images/cat/{name}.png" for name in (0, "missing", 1)]
    manifest_path = write_files(tmp_path, {"urls.csv": "\n".join(["path", *paths]).encode()}) / "urls.csv"
    assert decode_source(manifest_path).skipped == {paths[1]: "No such file or directory"}


def test_dropped_connection_is_retried(server, expected):
    server.should_drop = lambda path: sum(path == other_path for other_path, _ in server.downloads) == 1
    assert_same_images(decode_source(f"{server.url}/labels.csv"), expected)


def test_network_failure_is_neither_skipped_nor_cached(server, expected):
    server.should_drop = lambda path: path == "/images/cat/3.png"
    with pytest.raises(StorageError, match=r"Cannot read .*/images/cat/3\.png in 3 attempts"):
        decode_source(f"{server.url}/images")
    server.should_drop = lambda path: False
    assert_same_images(decode_source(f"{server.url}/images"), expected)


def test_refused_connection_is_not_missing_file(served_directory):
    with run_server(FileHandler, directory=served_directory) as stopped_server:
        pass
    with pytest.raises(StorageError, match="Cannot read"):
        decode_source([f"{stopped_server.url}/images/cat/0.png"])


def test_stream_raises_network_failure_that_its_reader_suppressed(server):
    server.should_drop = lambda path: True
    with pytest.raises(StorageError), parse_location(f"{server.url}/a.zip").open() as stream, suppress(Exception):
        stream.read()


def test_credentials_reach_server_but_no_file_or_message(server, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    authorization = f"Basic {base64.b64encode(f'user:{SECRET}'.encode()).decode()}"
    server.is_authorized = lambda handler: handler.headers["Authorization"] == authorization and SECRET in handler.path
    url = f"{server.url.replace('://', f'://user:{SECRET}@')}/a.zip?X-Amz-Signature={SECRET}&ticket={SECRET}"
    results = [
        twinview.pretrain(url, tmp_path / "run", **QUICK_SETTINGS | {"steps": 1, "device": "cpu"}),
        twinview.embed(tmp_path / "run", url, tmp_path / "embeddings.csv", device="cpu"),
        twinview.pick(tmp_path / "run", url, count=2, out=tmp_path / "page.html", device="cpu"),
    ]
    assert len(decode_source(tmp_path / "embeddings.csv")) == len(MEMBERS)
    server.is_authorized = lambda handler: False
    with pytest.raises(StorageError, match="was denied") as error:
        load_dataset(url)
    assert SECRET not in f"{results} {caplog.text} {traceback.format_exception(error.value)}"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_recorded_url_is_contacted_only_on_given_host(server, monkeypatch):
    monkeypatch.setattr(urls, "_registered_origins", set())
    identifiers = [f"{server.url}/a.zip/cat/0.png", f"{server.url}/a.zip/cat/missing.png"]
    assert select_existing_identifiers(identifiers) == []
    assert server.downloads == []
    parse_location(server.url)
    assert select_existing_identifiers(identifiers) == identifiers[:1]


def test_data_larger_than_cache_is_streamed(server, expected, tmp_path, monkeypatch):
    limit_bytes = 3 * SMALL_BLOCK_BYTES
    monkeypatch.setenv(LIMIT_VARIABLE, str(limit_bytes / 1e9))
    assert_same_images(decode_source(f"{server.url}/a.tar"), expected)
    assert sum(path.stat().st_size for path in tmp_path.rglob(f"*{FILE_SUFFIX}")) <= limit_bytes


@pytest.mark.parametrize("filename", ["a.zip", "a.tar"])
def test_random_access_downloads_only_requested_members(server, expected, tmp_path, monkeypatch, filename):
    monkeypatch.setattr(decoded_dataset, "get_available_memory_bytes", lambda: 0)
    decoded = decode_source(f"{server.url}/{filename}", use_cache=False)
    for path in tmp_path.rglob(f"*{FILE_SUFFIX}"):
        path.unlink()
    server.downloads.clear()
    indices = np.array([17, 2, 9])
    np.testing.assert_array_equal(decoded[indices], expected[indices])
    assert len(server.downloads) == 3
    assert max(size for _, size in server.downloads) < 1.5 * max(map(len, MEMBERS.values()))


@pytest.mark.parametrize("query", [f"sig={SECRET}", f"ticket={SECRET}", "v=2"])
def test_pattern_passes_query_to_each_shard(server, expected, query):
    server.is_authorized = lambda handler: handler.path.endswith(f".tar?{query}")
    assert_same_images(decode_source(f"{server.url}/shards/part-{{0..1}}.tar?{query}"), expected)


@pytest.mark.parametrize("is_list", [False, True])
def test_parquet_file_is_read_from_url_with_query(server, expected, is_list):
    url = f"{server.url}/a.parquet?ticket={SECRET}"
    decoded = decode_source([url] if is_list else url)
    assert (decoded.hashes.tolist(), decoded.images.labels) == (expected.hashes.tolist(), expected.images.labels)


def test_video_is_read_from_url_with_query(server):
    assert len(decode_source(f"{server.url}/clip.mp4?ticket={SECRET}")) == 2


def test_redacted_url_is_not_requested_without_its_query(server, monkeypatch):
    location = parse_location(f"{server.url}/images/cat/0.png?camera=left")
    monkeypatch.setattr(urls, "_signed_paths_by_url", {})
    with pytest.raises(OSError, match=urls.PUBLIC_PARAMETERS_VARIABLE):
        location.read_bytes()


def test_file_of_unknown_size_is_read_up_to_limit(server, monkeypatch):
    server.states_size = False
    monkeypatch.setattr(remote, "MAX_UNSIZED_BYTES", SMALL_BLOCK_BYTES)
    assert parse_location(f"{server.url}/images/cat/0.png").read_bytes() == MEMBERS["cat/0.png"]
    with pytest.raises(OSError, match="states no size"):
        parse_location(f"{server.url}/a.zip").read_bytes()


def test_other_fsspec_file_system_is_source(expected):
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe({f"memory://photos/{name}": content for name, content in MEMBERS.items()})
    try:
        assert_same_images(decode_source("memory://photos"), expected)
    finally:
        filesystem.rm("memory://photos", recursive=True)
