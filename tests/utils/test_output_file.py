"""Overwrite protection and crash safety of output files."""

import pathlib
import subprocess
import sys

import pytest

from twinview import TwinviewError
from twinview.errors import use_command_line_syntax
from twinview.utils.output_file import OutputFile, find_registered_outputs

KILLED_WRITER_SCRIPT = """
import os, pathlib, sys
from twinview.utils.output_file import OutputFile

with OutputFile(pathlib.Path(sys.argv[1])).write_atomically() as temporary_path:
    temporary_path.write_text("partial")
    os._exit(1)
"""


@pytest.fixture
def output_path(tmp_path):
    """A registered output with the content "previous"."""
    OutputFile(tmp_path / "out.csv").write_bytes(b"previous")
    return tmp_path / "out.csv"


@pytest.fixture
def interrupted_output_path(output_path):
    """A registered output whose replacement was killed while it was being written."""
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, output_path], check=False)
    assert len(list(output_path.parent.iterdir())) == 2, "The killed process should leave its staging directory."
    return output_path


def test_output_file_rejects_file_created_after_validation(tmp_path):
    output = OutputFile(tmp_path / "out.csv")
    output.path.write_text("user data")
    with pytest.raises(TwinviewError, match=r"out\.csv exists"):
        output.write_bytes(b"result")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_output_file_keeps_previous_content_when_killed(interrupted_output_path):
    assert interrupted_output_path.read_text() == "previous"


def test_output_file_removes_staging_directory_of_killed_process(interrupted_output_path):
    OutputFile(interrupted_output_path).write_bytes(b"new")
    assert [path.read_text() for path in interrupted_output_path.parent.iterdir()] == ["new"]


def test_output_file_writes_through_symbolic_link(output_path, tmp_path):
    (tmp_path / "link.csv").symlink_to(output_path)
    OutputFile(tmp_path / "link.csv").write_bytes(b"new")
    assert output_path.read_text() == "new"


def test_output_file_rejects_directory(tmp_path):
    with pytest.raises(TwinviewError, match="is not a file"):
        OutputFile(tmp_path, overwrite=True)


def test_output_file_error_names_python_parameters(output_path):
    output_path.write_text("edited")
    with pytest.raises(TwinviewError, match=r"has been edited.*`out`.*overwrite=True"):
        OutputFile(output_path)


def test_output_file_error_names_command_line_flags(output_path):
    output_path.write_text("edited")
    with use_command_line_syntax(), pytest.raises(TwinviewError, match=r"has been edited.*--out.*--overwrite"):
        OutputFile(output_path)


@pytest.mark.parametrize("convert", [str, pathlib.PurePath])
def test_from_argument_rejects_url_without_showing_it(convert):
    with pytest.raises(TwinviewError, match="must be a local path, but starts with s3://") as error:
        OutputFile.from_argument(convert("s3://key:secret@bucket/out.csv"), [".csv"], overwrite=False)
    assert "secret" not in str(error.value)


def test_from_argument_rejects_unsupported_suffix():
    with pytest.raises(TwinviewError, match=r"\.csv or \.npz; got out='result\.txt'"):
        OutputFile.from_argument("result.txt", [".csv", ".npz"], False)


def test_find_registered_outputs_excludes_edited_and_user_files(output_path, tmp_path):
    OutputFile(tmp_path / "edited.csv").write_bytes(b"result")
    (tmp_path / "edited.csv").write_text("edited")
    (tmp_path / "user.csv").write_text("previous")
    assert find_registered_outputs(tmp_path, ["edited.csv", "user.csv", output_path.name]) == {output_path.name}
