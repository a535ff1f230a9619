import pytest
from helpers.csv_records import read_csv_records
from helpers.predictors import create_predictor
from helpers.synthetic_data import CLASS_NAMES, create_smooth_image

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset


@pytest.fixture(scope="module")
def picked_records(pretrained_run_directory, labeled_directory, tmp_path_factory):
    manifest_path = tmp_path_factory.mktemp("pick") / "new-directory" / "to-label.csv"
    twinview.pick(pretrained_run_directory, labeled_directory, manifest_path, count=12)
    return read_csv_records(manifest_path)


def test_pick_manifest_has_the_documented_columns(picked_records):
    assert list(picked_records[0]) == ["path", "label", "picked_from"]


def test_pick_selects_distinct_images(picked_records):
    assert len({record["path"] for record in picked_records}) == 12


def test_pick_selects_only_training_images(picked_records):
    assert {record["path"].split("/")[-3] for record in picked_records} == {"train"}


def test_pick_covers_every_class(picked_records):
    assert {record["path"].split("/")[-2] for record in picked_records} == set(CLASS_NAMES)


def test_pick_refuses_to_overwrite_an_edited_manifest(pretrained_run_directory, labeled_directory, tmp_path):
    manifest_path = tmp_path / "to-label.csv"
    twinview.pick(pretrained_run_directory, labeled_directory, manifest_path, count=12)
    manifest_path.write_text(manifest_path.read_text().replace(",,", ",dots,", 1))
    with pytest.raises(TwinviewError, match="has been edited"):
        twinview.pick(pretrained_run_directory, labeled_directory, manifest_path, count=12)


@pytest.mark.parametrize("count", [0, 61])
def test_pick_rejects_a_count_out_of_range(pretrained_run_directory, labeled_directory, count):
    with pytest.raises(TwinviewError, match=f"count={count} is out of range.* 60"):
        twinview.pick(pretrained_run_directory, labeled_directory, count=count)


def test_pick_rejects_an_output_file_for_images_in_memory(pretrained_run_directory, tmp_path):
    with pytest.raises(TwinviewError, match=r"out=.*labels\.csv.* in memory"):
        twinview.pick(pretrained_run_directory, [create_smooth_image()] * 3, tmp_path / "labels.csv", count=1)


@pytest.mark.parametrize("suffix", [".csv", ".json"])
def test_pick_keeps_the_labels_and_splits_of_a_manifest(pretrained_run_directory, labeled_directory, tmp_path, suffix):
    paths = sorted(labeled_directory.glob("*/*/0[0-2].png"))
    labels = [path.parent.name if path.stem == "00" else "" for path in paths]
    rows = [f"{path},{label},{path.parts[-3]}\n" for path, label in zip(paths, labels, strict=True)]
    (tmp_path / "data.csv").write_text("path,label,split\n" + "".join(rows))
    twinview.pick(pretrained_run_directory, tmp_path / "data.csv", tmp_path / f"round{suffix}", count=2)
    dataset = load_dataset(tmp_path / f"round{suffix}")
    assert dataset.labels == [*sorted(CLASS_NAMES) * 2, None, None]
    assert dataset.splits == ["test"] * 3 + ["train"] * 5


def test_pick_manifest_states_the_task(pretrained_run_directory, labeled_directory, tmp_path):
    twinview.pick(pretrained_run_directory, labeled_directory, tmp_path / "round.csv", count=2, task="regression")
    assert [record["label_task"] for record in read_csv_records(tmp_path / "round.csv")] == ["regression"] * 2


@pytest.mark.parametrize(
    ("names", "task", "message"),
    [("cat\nn/a", None, "'n/a'.* missing label"), ("cat\nCat", None, "letter case"), ("cat", "regression", "numbers")],
)
def test_pick_rejects_an_unusable_class_list(
    pretrained_run_directory, labeled_directory, tmp_path, names, task, message
):
    (tmp_path / "classes.txt").write_text(names)
    with pytest.raises(TwinviewError, match=message):
        twinview.pick(pretrained_run_directory, labeled_directory, count=2, task=task, classes=tmp_path / "classes.txt")


def test_pick_rejects_another_task_than_that_of_the_model(labeled_directory):
    with pytest.raises(TwinviewError, match="task='regression' differs"):
        twinview.pick(create_predictor(), labeled_directory, count=2, task="regression")
