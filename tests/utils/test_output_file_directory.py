import shutil

import pytest

from twinview.errors import TwinviewError
from twinview.utils.output_file import OutputDirectory, find_registered_outputs

NAME = "train/a.png"


def write_file(directory, content, overwrite=False, inputs=()):
    OutputDirectory(directory, "heatmaps", [NAME], overwrite, inputs).write_files([(NAME, content)])
    return directory / NAME


def test_output_directory_replaces_its_own_file_after_a_move(tmp_path):
    write_file(tmp_path / "first", b"old")
    shutil.move(tmp_path / "first", tmp_path / "second")
    assert write_file(tmp_path / "second", b"new").read_bytes() == b"new"


def test_output_directory_replaces_edited_file_only_with_overwrite(tmp_path):
    path = write_file(tmp_path, b"old")
    path.write_bytes(b"edited")
    with pytest.raises(TwinviewError, match=r"has been edited.*`heatmaps`.*overwrite=True"):
        write_file(tmp_path, b"new")
    assert path.read_bytes() == b"edited"
    assert write_file(tmp_path, b"new", overwrite=True).read_bytes() == b"new"


def test_output_directory_keeps_file_that_appears_after_validation(tmp_path):
    output = OutputDirectory(tmp_path, "heatmaps", ["a.png"], False)
    (tmp_path / "a.png").write_bytes(b"user")
    with pytest.raises(TwinviewError, match="was not written there by twinview"):
        output.write_files([("a.png", b"new")])
    assert (tmp_path / "a.png").read_bytes() == b"user"


def test_output_directory_never_replaces_an_input(tmp_path):
    path = write_file(tmp_path, b"old")
    with pytest.raises(TwinviewError, match="is an input"):
        write_file(tmp_path, b"new", overwrite=True, inputs=[path])


def test_output_directory_rejects_a_file_path(tmp_path):
    with pytest.raises(TwinviewError, match="is not a directory"):
        write_file(write_file(tmp_path, b"old"), b"new")


def test_find_registered_outputs_finds_unedited_files_of_nested_directory(tmp_path):
    write_file(tmp_path / "a" / "unedited", b"old")
    write_file(tmp_path / "edited", b"old").write_bytes(b"edited")
    paths = [f"a/unedited/{NAME}", f"edited/{NAME}", NAME]
    assert find_registered_outputs(tmp_path, paths) == {paths[0]}
