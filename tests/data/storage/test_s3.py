"""Tests against the S3 server that .ci/run starts on loopback. Reads pass through a proxy that injects faults."""

import os
import uuid

import fsspec
import pytest
from helpers.archives import assert_same_images, create_members, decode_source, encode_image, write_archive, write_files
from helpers.servers import HOST, ProxyHandler, run_server

from twinview.data.factory import load_dataset
from twinview.data.storage.files import StorageError
from twinview.errors import TwinviewError

PORT_VARIABLE = "TWINVIEW_TEST_S3_PORT"
CREDENTIALS = {"key": "twinview-test", "secret": "twinview-test-secret"}
MEMBERS = create_members("cat/1.png", "cat/2 é+%.png", "dog/3.png", "dog/a::b.png")
# S3 lists at most 1,000 keys in one response. The proxy's client asks for fewer, which keeps the test fast.
PAGE_SIZE = 3


def create_options(port):
    return {**CREDENTIALS, "endpoint_url": f"http://{HOST}:{port}", "client_kwargs": {"region_name": "us-east-1"}}


@pytest.fixture(scope="module")
def filesystem():
    """A client that writes to the server directly."""
    if PORT_VARIABLE not in os.environ and not os.environ.get("TWINVIEW_TEST_ALL"):
        pytest.skip("needs the S3 server of .ci/run")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # The retries under test are twinview's.
        yield fsspec.filesystem("s3", **create_options(int(os.environ[PORT_VARIABLE])))


@pytest.fixture(scope="module")
def local_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bucket")
    write_files(directory / "images", MEMBERS)
    write_archive(directory / "a.zip", MEMBERS)
    for index in range(2):
        write_archive(directory / f"shards/part-{index}.tar", list(MEMBERS.items())[2 * index : 2 * index + 2])
    rows = "".join(f"images/{name},{name[:3]}\n" for name in (*MEMBERS, "dog/missing.png"))
    write_files(directory / "pages", {f"{index:02}.png": b"" for index in range(3 * PAGE_SIZE + 1)})
    return write_files(directory, {"labels.csv": f"path,label\n{rows}".encode()})


@pytest.fixture(scope="module")
def bucket(filesystem, local_directory):
    bucket = f"s3://test-{uuid.uuid4().hex}"
    filesystem.mkdir(bucket)
    paths = [path for path in local_directory.rglob("*") if path.is_file()]
    filesystem.pipe({f"{bucket}/{path.relative_to(local_directory).as_posix()}": path.read_bytes() for path in paths})
    yield bucket
    filesystem.rm(bucket, recursive=True)


@pytest.fixture(scope="module")
def shared_proxy(filesystem):
    port = int(os.environ[PORT_VARIABLE])
    with run_server(ProxyHandler, port=port) as server, pytest.MonkeyPatch.context() as monkeypatch:
        options = create_options(server.server_port) | {"s3_additional_kwargs": {"MaxKeys": PAGE_SIZE}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield server


@pytest.fixture(autouse=True)
def proxy(shared_proxy):
    shared_proxy.downloads.clear()
    shared_proxy.should_drop = lambda path: False
    return shared_proxy


@pytest.fixture
def expected(local_directory):
    return decode_source(local_directory / "images", use_cache=False)


@pytest.mark.parametrize("path", ["images/", "a.zip", "shards", "shards/part-{0..1}.tar", "sh*/*.tar"])
def test_s3_source_matches_local_directory(bucket, expected, path):
    assert_same_images(decode_source(f"{bucket}/{path}"), expected)


def test_s3_listing_has_all_pages(bucket, proxy):
    assert len(load_dataset(f"{bucket}/pages")) == 3 * PAGE_SIZE + 1
    assert any("continuation-token" in path for path, _ in proxy.downloads)


def test_s3_listing_fails_if_one_page_is_lost(bucket, proxy):
    proxy.should_drop = lambda path: "continuation-token" in path
    with pytest.raises(StorageError, match="Cannot read"):
        load_dataset(f"{bucket}/pages")


def test_s3_missing_object_is_skipped_and_listed(bucket, expected):
    decoded = decode_source(f"{bucket}/labels.csv")
    assert_same_images(decoded, expected)
    assert decoded.skipped == {"images/dog/missing.png": "No such file or directory"}
    with pytest.raises(TwinviewError, match="There is no directory or file"):
        load_dataset(f"{bucket}/missing")


def test_s3_dropped_connection_is_retried_and_never_cached(bucket, proxy, expected):
    proxy.should_drop = lambda path: path.endswith("3.png")
    with pytest.raises(StorageError, match=r"3\.png in 3 attempts"):
        decode_source(f"{bucket}/images")
    proxy.downloads.clear()
    proxy.should_drop = lambda path: path.endswith("3.png") and len(list_image_downloads(proxy)) == 1
    assert_same_images(decode_source(f"{bucket}/images"), expected)
    assert list_image_downloads(proxy) == ["3.png", "3.png"]


def test_s3_replaced_object_is_downloaded_again(filesystem, bucket):
    hashes = []
    for seed in range(2):
        filesystem.pipe(f"{bucket}/changing/a.png", encode_image(seed))
        hashes += decode_source(f"{bucket}/changing").hashes.tolist()
    assert hashes[0] != hashes[1]


def test_s3_wrong_secret_is_reported_without_showing_it(bucket, proxy, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", create_options(proxy.server_port) | {"secret": "hunter2"})
    with pytest.raises(StorageError, match="was denied") as error:
        load_dataset(f"{bucket}/images")
    assert "hunter2" not in str(error.value)


def list_image_downloads(proxy):
    return [path.rpartition("/")[2] for path, _ in proxy.downloads if path.endswith(".png")]
