"""Tests of zip and tar files, whose reference is the same files in a directory."""

import io
import struct
import tarfile
import zipfile

import pytest
from helpers.archives import (
    assert_same_images,
    create_members,
    decode_source,
    encode_image,
    write_archive,
    write_files,
)

from twinview.data import parallel_decoder, samples
from twinview.data.factory import load_dataset
from twinview.data.storage import archive_member, files
from twinview.data.storage.file_cache import LIMIT_VARIABLE
from twinview.errors import TwinviewError

MEMBERS = {
    **create_members(
        *("photos/train/cat/1.png", "photos/train/cat/no_suffix", "photos/train/Käfer/2.png"),
        *("photos/test/cat/3.png", "photos/test/Käfer/a#1.png"),
        *("photos/.hidden/4.png", "photos/run/preview.png", "__MACOSX/photos/train/cat/5.png"),
    ),
    "photos/train/cat/._1.png": b"resource fork",
    "photos/train/cat/corrupt.png": b"not an image",
    "photos/train/metadata.csv": "file_name,group\ncat/1.png,a\nKäfer/2.png,b\n".encode(),
    "photos/raw.nef": b"unsupported",
    "photos/run/run.json": b"{}",
    "photos/run/images.json": b"{}",
}
THREE_IMAGES = create_members("a.png", "b.png", "c.png")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return decode_source(write_files(tmp_path_factory.mktemp("unpacked"), MEMBERS))


def replace_bytes(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


@pytest.mark.parametrize(
    ("filename", "compression"),
    [
        *(("a.zip", method) for method in (*archive_member.COMPRESSED_METHODS, zipfile.ZIP_STORED)),
        *((name, None) for name in ("a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz")),
    ],
)
def test_archive_matches_unpacked_directory(tmp_path, expected, filename, compression):
    decoded = decode_source(write_archive(tmp_path / filename, MEMBERS, compression), use_cache=False)
    assert_same_images(decoded, expected)
    assert decoded.images.paths == expected.images.paths
    assert decoded.skipped == expected.skipped
    assert sorted(decoded.skipped) == ["photos/raw.nef", "photos/train/cat/corrupt.png"]
    assert set(decoded.images.classes) == {"cat", "Käfer"}
    assert set(decoded.images.groups) == {None, "a", "b"}


def test_archive_reuses_cached_pixels_of_unpacked_directory(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(samples, "decode_image", lambda *arguments: pytest.fail("a cached image was decoded"))
    members = {name: content for name, content in MEMBERS.items() if "corrupt" not in name}
    assert_same_images(decode_source(write_archive(tmp_path / "a.zip", members)), expected)


def test_rewritten_archive_is_read_again(tmp_path):
    path = write_archive(tmp_path / "a.tar", {"a.png": encode_image(0)})
    first_hashes = decode_source(path).hashes
    write_archive(path, {"a.png": encode_image(1)})
    assert decode_source(path).hashes != first_hashes


def test_worker_processes_read_archive(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(parallel_decoder, "MIN_IMAGES_FOR_PROCESSES", 0)
    monkeypatch.setattr("twinview.data.decoded_dataset.get_core_count", lambda: 2)
    assert_same_images(decode_source(write_archive(tmp_path / "a.tar.gz", MEMBERS), use_cache=False), expected)


def test_directory_and_manifest_inside_archive_are_sources(tmp_path):
    path = write_archive(tmp_path / "a.zip", MEMBERS | {"labels.csv": b"path,label\n1,x\nphotos/test/cat/3.png,y\n"})
    assert load_dataset(path / "photos/test").paths == ["Käfer/a#1.png", "cat/3.png"]
    assert decode_source(path / "labels.csv").images.paths == ["photos/train/cat/1.png", "photos/test/cat/3.png"]
    assert len(decode_source(path / "photos/test/cat/3.png")) == 1


def test_directory_named_like_archive_is_directory(tmp_path):
    assert len(decode_source(write_files(tmp_path / "photos.zip", THREE_IMAGES))) == 3


@pytest.mark.parametrize("filename", ["a.zip", "a.tar"])
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_member_names_are_normalized_as_by_extraction(tmp_path, filename):
    names = ("cat\\1.png", "./cat/2.png", "/dog/3.png", "dog/4.png", "../outside.png", "dog/4.png")
    path = write_archive(tmp_path / filename, [(name, encode_image(seed)) for seed, name in enumerate(names)])
    decoded = decode_source(path)
    assert decoded.images.paths == ["cat/1.png", "cat/2.png", "dog/3.png", "dog/4.png"]
    assert decoded.images.get_file(3).read_bytes() == encode_image(5)
    assert decoded.skipped == {"../outside.png": "the path leads outside the archive"}


@pytest.mark.parametrize("stored_name", ["Käfer".encode(), "Käfer_".encode("cp437")])
def test_zip_name_without_utf8_flag_is_decoded(tmp_path, stored_name):
    path = write_archive(tmp_path / "a.zip", create_members("XXXXXX/1.png", "cat/2.png"))
    replace_bytes(path, b"XXXXXX", stored_name)
    assert decode_source(path).images.labels[0].rstrip("_") == "Käfer"


def test_tar_name_that_is_not_utf8_is_readable(tmp_path):
    path = write_archive(tmp_path / "a.tar", create_members("caf\udce9.png"), tar_format=tarfile.GNU_FORMAT)
    assert decode_source(path).images.paths == ["caf\udce9.png"]


def test_links_resolve_within_archive_only(tmp_path):
    outside_path = write_files(tmp_path, THREE_IMAGES) / "a.png"
    path = write_archive(tmp_path / "a.tar", create_members("cat/1.png"))
    links = {"dog/hard.png": "cat/1.png", "dog/soft.png": "../cat/1.png", "dog/outside.png": str(outside_path)}
    with tarfile.open(path, "a") as archive:
        for name, target in links.items():
            info = tarfile.TarInfo(name)
            info.type = tarfile.LNKTYPE if "hard" in name else tarfile.SYMTYPE
            info.linkname = target
            archive.addfile(info)
    decoded = decode_source(path)
    assert len(decoded) == 3
    assert len(set(decoded.hashes.tolist())) == 1
    assert decoded.skipped == {"dog/outside.png": "the link's target is not a file in the archive"}


def test_zip64_and_symbolic_link_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    link = zipfile.ZipInfo("link.png")
    link.external_attr = 0o120777 << 16
    path = write_archive(tmp_path / "a.zip", [*THREE_IMAGES.items(), (link, b"a.png")])
    assert b"PK\x06\x06" in path.read_bytes()
    hashes = decode_source(path).hashes
    assert len(hashes) == 4
    assert hashes[0] == hashes[3]


def test_zip_member_with_wrong_checksum_is_skipped_and_listed(tmp_path):
    path = write_archive(tmp_path / "a.zip", THREE_IMAGES, zipfile.ZIP_STORED)
    replace_bytes(path, THREE_IMAGES["b.png"], THREE_IMAGES["b.png"][:-1] + b"?")
    assert decode_source(path).skipped == {"b.png": "the archive member is corrupt: its CRC-32 does not match"}


def test_encrypted_zip_is_refused_with_reason(tmp_path):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.png", b"ciphertext")
        archive.infolist()[0].flag_bits |= 1
    with pytest.raises(TwinviewError, match=r"a\.png: the archive member is encrypted"):
        decode_source(path)


@pytest.mark.parametrize("filename", ["a.tar", "a.tar.gz"])
def test_truncated_tar_keeps_complete_members(tmp_path, filename, caplog):
    members = create_members(*(f"{index}.png" for index in range(8)))
    path = write_archive(tmp_path / filename, members)
    path.write_bytes(path.read_bytes()[: 5 * len(members["0.png"])])
    decoded = decode_source(path)
    assert decoded.images.paths[:2] == ["0.png", "1.png"]
    assert "it is truncated" in decoded.skipped["."]
    assert "may be missing" in caplog.text


def test_tar_listing_resumes_after_corrupt_header(tmp_path):
    path = write_archive(tmp_path / "a.tar", THREE_IMAGES)
    replace_bytes(path, b"b.png", b"x.png")
    decoded = decode_source(path)
    assert decoded.images.paths == ["a.png", "c.png"]
    assert "is corrupt" in decoded.skipped["."]


@pytest.mark.parametrize("filename", ["a.zip", "a.tar", "a.tar.xz"])
def test_unreadable_archive_is_refused_by_name(tmp_path, filename):
    path = write_archive(tmp_path / filename, THREE_IMAGES)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(TwinviewError, match=rf"Cannot read the archive .*{filename}: it is truncated"):
        load_dataset(path)


def test_member_above_expansion_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_member, "MAX_EXPANDED_BYTES", 2**20)
    members = {"bomb.png": bytes(2 * 2**20), **THREE_IMAGES}
    reason = "expands to 2 MiB, and the limit for a compressed member is 1 MiB"
    assert reason in decode_source(write_archive(tmp_path / "a.zip", members)).skipped["bomb.png"]
    with pytest.raises(TwinviewError, match=reason):
        load_dataset(write_archive(tmp_path / "a.tar.gz", members))
    assert len(load_dataset(write_archive(tmp_path / "a.tar", members))) == 4


def test_member_with_false_size_is_not_expanded(tmp_path):
    size = 2**20 + 7
    path = write_archive(tmp_path / "a.zip", {"bomb.png": bytes(size), **THREE_IMAGES})
    replace_bytes(path, struct.pack("<I", size), struct.pack("<I", 100))
    assert "declared size of 100 bytes" in decode_source(path).skipped["bomb.png"]


def test_compressed_tar_larger_than_cache_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1e-6")
    with pytest.raises(TwinviewError, match=r"Decompress it to a \.tar file"):
        load_dataset(write_archive(tmp_path / "a.tar.gz", THREE_IMAGES))


@pytest.mark.parametrize("filename", ["a.zip", "a.tar"])
def test_large_member_is_streamed(tmp_path, expected, monkeypatch, filename):
    monkeypatch.setattr(files, "MAX_READ_BYTES", 100)
    decoded = decode_source(write_archive(tmp_path / filename, MEMBERS, zipfile.ZIP_STORED), use_cache=False)
    assert_same_images(decoded, expected)
    with decoded.images.get_file(0).open() as stream:
        assert not isinstance(stream, io.BytesIO)


def test_manifest_finds_images_in_archive_next_to_it(tmp_path):
    write_archive(tmp_path / "train.zip", create_members("train/1.png"))
    write_archive(tmp_path / "test.zip", create_members("test/1.png"))
    write_files(tmp_path, {"train.csv": b"id,label\n1,cat\n"})
    assert decode_source(tmp_path / "train.csv").images.paths == ["train.zip/train/1.png"]


def test_identifier_with_fragment_is_source(tmp_path):
    path = write_archive(tmp_path / "a.zip", THREE_IMAGES)
    assert load_dataset(f"{path}/a.png#xywh=0,0,9,7").read_image(0).pixels.shape == (7, 9, 3)
