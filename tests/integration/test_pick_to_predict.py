"""The workflow from `pick`, through a manifest that is filled in with a spreadsheet, to `finetune` and `predict`."""

import numpy as np
import pytest
from helpers.csv_records import read_csv_records

import twinview
from twinview import TwinviewError

PROBABILITY_COLUMNS = ["p(across)", "p(dots)", "p(down)"]


@pytest.fixture(scope="module")
def prediction_records(pretrained_run_directory, labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("workflow")
    manifest_path = directory / "labels.csv"
    twinview.pick(pretrained_run_directory, labeled_directory, manifest_path, count=12)
    paths = [record["path"] for record in read_csv_records(manifest_path)]
    # Spreadsheets in many locales save with semicolons.
    manifest_path.write_text("\n".join(["path;label", *(f"{path};{path.split('/')[-2]}" for path in paths)]))
    twinview.finetune(pretrained_run_directory, manifest_path, directory / "classifier", steps=3)
    twinview.predict(directory / "classifier", labeled_directory / "test", directory / "predictions.csv")
    return read_csv_records(directory / "predictions.csv")


def test_predict_is_accurate_after_finetuning_on_picked_images(prediction_records):
    assert np.mean([record["path"].startswith(record["label"]) for record in prediction_records]) > 0.7


def test_predict_csv_has_the_documented_columns(prediction_records):
    expected = ["path", "label", "confidence", "unfamiliar", *PROBABILITY_COLUMNS, "data_folder"]
    assert list(prediction_records[0]) == expected


def test_predict_probabilities_sum_to_one(prediction_records):
    probabilities = np.float32([[record[column] for column in PROBABILITY_COLUMNS] for record in prediction_records])
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)


def test_predict_rejects_an_encoder_without_classes(pretrained_run_directory, labeled_directory):
    with pytest.raises(TwinviewError, match="finetune"):
        twinview.predict(pretrained_run_directory, labeled_directory)
