"""Commands on archives: their outputs identify the members, and are read back after everything has moved."""

import shutil

import numpy as np
import pytest
from helpers.archives import write_archive
from helpers.csv_records import read_csv_records
from helpers.dataset_files import write_manifest

import twinview
from twinview.data.factory import load_dataset
from twinview.errors import TwinviewError

SOURCES = ("images.zip", "shards/part-{0..1}.tar")


@pytest.fixture
def project_directory(labeled_directory, tmp_path):
    root = labeled_directory / "test"
    members = [(path.relative_to(root).as_posix(), path.read_bytes()) for path in sorted(root.rglob("*.*"))]
    write_archive(tmp_path / "project/images.zip", members)
    write_archive(tmp_path / "project/shards/part-0.tar", members[:15])
    write_archive(tmp_path / "project/shards/part-1.tar", members[15:])
    return tmp_path / "project"


@pytest.mark.parametrize("source", SOURCES)
def test_embed_output_is_read_back_after_move(pretrained_run_directory, labeled_directory, project_directory, source):
    expected = twinview.embed(pretrained_run_directory, labeled_directory / "test")["embeddings"]
    twinview.embed(pretrained_run_directory, project_directory / source, project_directory / "results/out.csv")
    moved_directory = project_directory.rename(project_directory.with_name("moved"))
    result = twinview.embed(pretrained_run_directory, moved_directory / "results/out.csv")
    np.testing.assert_array_equal(result["embeddings"], expected)


def test_stored_labels_follow_moved_shards(pretrained_run_directory, project_directory, caplog):
    twinview.pick(pretrained_run_directory, project_directory / SOURCES[1], count=9, out=project_directory / "1.csv")
    rows = read_csv_records(project_directory / "1.csv")
    for row in rows:
        row["label"] = row["path"].split("/")[-2]
    write_manifest(project_directory / "1.csv", list(rows[0]), [list(row.values()) for row in rows])
    twinview.finetune(pretrained_run_directory, project_directory / "1.csv", project_directory / "classifier")
    assert "does not exist" not in caplog.text

    moved_directory = shutil.move(project_directory, project_directory.with_name("moved"))
    twinview.pick(moved_directory / "classifier", moved_directory / SOURCES[1], count=2, out=moved_directory / "2.csv")
    carried_labels = {row["path"]: row["label"] for row in read_csv_records(moved_directory / "2.csv") if row["label"]}
    assert carried_labels == {row["path"]: row["label"] for row in rows}


@pytest.mark.parametrize("source", SOURCES)
def test_archive_is_protected_as_input(pretrained_run_directory, project_directory, source):
    archive_path = project_directory / source.replace("{0..1}", "1")
    assert str(archive_path) in load_dataset(project_directory / source).iterate_input_files()
    (project_directory / "link.csv").symlink_to(archive_path)
    with pytest.raises(TwinviewError, match="input"):
        twinview.embed(
            pretrained_run_directory, project_directory / source, project_directory / "link.csv", overwrite=True
        )
