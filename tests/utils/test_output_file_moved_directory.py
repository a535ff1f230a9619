import pytest

from twinview import TwinviewError
from twinview.utils.output_file import OutputFile


@pytest.fixture
def moved_directory(tmp_path):
    """A directory that was renamed after result.csv was written and registered in it."""
    OutputFile(tmp_path / "study" / "result.csv", use_local_registry=True).write_bytes(b"first")
    return (tmp_path / "study").rename(tmp_path / "moved")


def read_csv_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.csv")}


def test_output_file_replaces_an_unchanged_file_in_a_moved_directory(moved_directory):
    OutputFile(moved_directory / "result.csv", use_local_registry=True).write_bytes(b"second")
    assert read_csv_files(moved_directory) == {"result.csv": b"second"}


def test_output_file_rejects_an_edited_file_in_a_moved_directory(moved_directory):
    (moved_directory / "result.csv").write_bytes(b"notes")
    with pytest.raises(TwinviewError, match="edited"):
        OutputFile(moved_directory / "result.csv", use_local_registry=True)
    assert read_csv_files(moved_directory) == {"result.csv": b"notes"}


def test_output_file_backs_up_an_unregistered_file_in_a_moved_directory(moved_directory):
    (moved_directory / "other.csv").write_bytes(b"notes")
    OutputFile(moved_directory / "other.csv", use_local_registry=True).write_bytes(b"second")
    expected = {"result.csv": b"first", "other.csv": b"second", "other-backup-1.csv": b"notes"}
    assert read_csv_files(moved_directory) == expected
