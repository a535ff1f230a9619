import json

import numpy as np
import pyarrow.parquet
import pytest
from helpers.csv_records import read_csv_records
from helpers.predictors import create_predictor
from helpers.synthetic_data import create_smooth_image, write_smooth_images

import twinview

EXPECTED_COLUMNS = {
    "single-label": ["path", "label", "confidence", "unfamiliar", "p(cat)", "p(dog)", "p(fox)"],
    "multi-label": ["path", "label", "unfamiliar", "p(cat)", "p(dog)", "p(fox)"],
    "regression": ["path", "value", "lower", "upper", "unfamiliar"],
}


@pytest.mark.parametrize("task", EXPECTED_COLUMNS)
def test_predict_files_have_the_columns_of_the_task(tmp_path, task):
    model = create_predictor(task, images=write_smooth_images(tmp_path, 12))
    result = twinview.predict(model, tmp_path)
    twinview.predict(model, tmp_path, tmp_path / "out.csv")
    twinview.predict(model, tmp_path, tmp_path / "out.parquet")
    records = read_csv_records(tmp_path / "out.csv")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert list(records[0]) == list(table) == EXPECTED_COLUMNS[task]
    assert [record["unfamiliar"] == "true" for record in records] == table["unfamiliar"] == result["unfamiliar"]
    if task == "regression":
        assert [float(record["value"]) for record in records] == table["value"] == result["values"].tolist()
        assert np.all((result["lower"] < result["values"]) & (result["values"] < result["upper"]))
    else:
        assert [record["label"] for record in records] == table["label"] == result["labels"]
        assert table["p(dog)"] == result["probabilities"][:, 1].tolist()


@pytest.mark.parametrize("task", EXPECTED_COLUMNS)
def test_predict_label_studio_tasks_hold_the_predictions(tmp_path, task):
    model = create_predictor(task, images=write_smooth_images(tmp_path / "images", 6))
    (tmp_path / "images" / "000.png").write_bytes(b"")
    result = twinview.predict(model, tmp_path / "images")
    twinview.predict(model, tmp_path / "images", tmp_path / "tasks.json")
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    assert [item["data"]["image"][-7:] for item in tasks] == result["paths"]
    values = [[entry["value"] for entry in item["predictions"][0]["result"]] for item in tasks]
    if task == "regression":
        np.testing.assert_allclose([value["number"] for (value,) in values], result["values"], rtol=1e-5)
    else:
        assert [";".join(value[0]["choices"]) if value else "" for value in values] == result["labels"]


def test_predict_on_in_memory_images_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path))
    assert twinview.predict(create_predictor(), [create_smooth_image()])["images"] == 1
    assert not list(tmp_path.iterdir())
