import shutil

import pytest
from helpers.encoders import create_encoder
from helpers.synthetic_data import create_smooth_image, write_image, write_smooth_images

from twinview.curation.review_record import ReviewRecord
from twinview.data.factory import load_dataset
from twinview.models.embedding import decode_dataset

MODEL = create_encoder()


def update_record(directory, rows):
    """Record a manifest's rows of a path, a label and a status, and read the record again."""
    (directory / "labels.csv").write_text("\n".join(["path,label,review_status", *rows]))
    ReviewRecord.read(directory).write_update(directory, load_dataset(directory / "labels.csv"), MODEL.spec)
    return ReviewRecord.read(directory)


def match_statuses(record, data):
    dataset = load_dataset(data)
    marks = record.match_images(decode_dataset(MODEL, dataset), dataset)
    return {dataset.paths[index]: (mark.status, mark.label) for index, mark in marks.items()}


@pytest.fixture
def record(tmp_path):
    write_smooth_images(tmp_path / "photos", 4)
    return update_record(tmp_path, ["photos/000.png,a,excluded", "photos/001.png,b,unsure", "photos/002.png,a,"])


def test_review_record_follows_moved_images_and_not_their_paths(record, tmp_path):
    (tmp_path / "photos/000.png").rename(tmp_path / "photos/moved.png")
    write_image(tmp_path / "photos/000.png", create_smooth_image(9))
    assert match_statuses(record, tmp_path / "photos") == {"moved.png": ("excluded", "a"), "001.png": ("unsure", "b")}


def test_review_record_does_not_mark_the_original_of_an_excluded_copy(record, tmp_path):
    shutil.copy(tmp_path / "photos/000.png", tmp_path / "photos/original.png")
    assert list(match_statuses(record, tmp_path / "photos")) == ["000.png", "001.png"]
    (tmp_path / "audit.csv").write_text("path,review_status\nphotos/000.png,excluded\nphotos/original.png,\n")
    assert not match_statuses(record, tmp_path / "audit.csv")
    (tmp_path / "photos/original.png").rename(tmp_path / "photos/0.png")  # It now precedes its copy.
    assert list(match_statuses(record, (tmp_path / "photos").rename(tmp_path / "moved"))) == ["000.png", "001.png"]


def test_review_record_replaces_the_mark_of_a_moved_image(record, tmp_path):
    (tmp_path / "photos").rename(tmp_path / "moved")
    updated_record = update_record(
        tmp_path, ["moved/000.png,a,excluded", "moved/001.png,b,excluded", "moved/002.png,a,"]
    )
    assert [mark.status for mark in updated_record.marked_images] == ["excluded", "excluded"]


def test_review_record_keeps_a_status_until_a_manifest_lists_the_image(record, tmp_path):
    updated_record = update_record(tmp_path, ["photos/001.png,b,"])
    assert match_statuses(updated_record, tmp_path / "photos") == {"000.png": ("excluded", "a")}
    assert update_record(tmp_path, ["photos/000.png,a,"]) == ReviewRecord()
