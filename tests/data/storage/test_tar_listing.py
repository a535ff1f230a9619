"""Tests of the tar header parser against `tarfile`."""

import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinview.data.storage.tar_listing import list_tar_members

NAMES = st.lists(st.text("aé猫 .=\n7", min_size=1, max_size=45), min_size=1, max_size=4).map("/".join)


def encode_tar(members, tar_format):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format, encoding="utf-8") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            info.mtime = 1.5  # A fraction gives each member a pax header.
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def list_members(content):
    return list_tar_members(lambda offset, size: content[offset : offset + size])


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@given(members=st.lists(st.tuples(NAMES, st.binary(max_size=1100)), max_size=5))
def test_list_tar_members_matches_tarfile(members, tar_format):
    content = encode_tar(members, tar_format)
    with tarfile.open(fileobj=io.BytesIO(content), encoding="utf-8") as archive:
        expected = [(info.name, info.offset_data, info.size) for info in archive]
    listing = list_members(content)
    assert [(name, *record[:2]) for name, record in listing.entries] == expected
    assert listing.damage is None


def test_list_tar_members_joins_ustar_prefix_and_concatenated_files():
    long_name = f"{'d' * 90}/{'n' * 90}.png"
    content = encode_tar([(long_name, b"1")], tarfile.USTAR_FORMAT) + encode_tar([("b", b"2")], tarfile.GNU_FORMAT)
    assert [name for name, _ in list_members(content).entries] == [long_name, "b"]


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_list_tar_members_reads_size_above_octal_range(tar_format):
    info = tarfile.TarInfo("large")
    info.size = 9 * 2**30
    [(_, record)] = list_members(info.tobuf(tar_format)).entries
    assert record[2] == info.size
