"""Results are dicts with a short repr, a notebook display and a table."""

import base64
import io
import json
import pickle
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers.encoders import create_encoder
from helpers.synthetic_data import CLASS_NAMES, create_smooth_image, write_image
from IPython.core.formatters import DisplayFormatter
from PIL import Image

import twinview
from twinview.commands.audit import AuditRow
from twinview.commands.result import CommandResult
from twinview.errors import TwinviewError

MARKUP = "<script>alert(1)<&script>"


@pytest.fixture(scope="module")
def classifier():
    return create_encoder(image_size=16, classes=list(CLASS_NAMES))


def format_display(value):
    """Return what IPython sends to a notebook, by MIME type."""
    return DisplayFormatter().format(value)[0]


def extract_thumbnails(html):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)"', html)]


def test_result_behaves_as_plain_dict(classifier, labeled_directory):
    result = twinview.cluster(classifier, labeled_directory / "test", count=3)
    assert isinstance(result, CommandResult)
    assert result == json.loads(json.dumps(result))
    restored = pickle.loads(pickle.dumps(result))
    assert restored == result
    assert restored.to_pandas().equals(result.to_pandas())


def test_result_of_in_memory_images_is_pickled_without_them(classifier):
    result = twinview.embed(classifier, [create_smooth_image(seed, 200, 100) for seed in range(3)])
    assert [image.size for image in extract_thumbnails(format_display(result)["text/html"])] == [(32, 64)] * 3
    assert len(pickle.dumps(result)) < 200 * 100


def test_result_display_is_short(classifier, labeled_directory):
    result = twinview.predict(classifier, labeled_directory)
    output = format_display(result)
    assert output["text/plain"] == repr(result)
    assert len(repr(result).splitlines()) == len(result) + 2
    assert "(90 items)" in repr(result)
    assert "shape (90, 3)" in repr(result)
    assert len(extract_thumbnails(output["text/html"])) == 8


def test_encoder_display_is_one_line(classifier):
    text = format_display(classifier)["text/plain"]
    assert "\n" not in text
    assert "across" in text


def test_result_thumbnails_show_their_rows(classifier, tmp_path):
    for level in (20, 120, 220):
        write_image(tmp_path / f"{level}.png", np.full((20, 20, 3), level, np.uint8))
    result = twinview.search(classifier, tmp_path, tmp_path / "220.png", top=3)
    levels = [np.mean(image) for image in extract_thumbnails(format_display(result)["text/html"])]
    assert levels == pytest.approx([int(path.removesuffix(".png")) for path in result.to_pandas()["path"]], abs=2)


def test_result_display_survives_deleted_images(classifier, labeled_directory, tmp_path):
    result = twinview.embed(classifier, shutil.copytree(labeled_directory / "test" / "dots", tmp_path / "dots"))
    shutil.rmtree(tmp_path / "dots")
    html = format_display(result)["text/html"]
    assert "00.png" in html
    assert "<img" not in html


def test_result_display_escapes_user_text():
    entries = {"classes": [MARKUP], "skipped": {MARKUP: MARKUP}, "paths": [MARKUP], "labels": [MARKUP]}
    html = format_display(CommandResult("predict", entries | {"probabilities": np.ones((1, 1))}))["text/html"]
    assert "<script" not in html
    assert "p(&lt;script&gt;" in html


@pytest.mark.parametrize("command", ["predict", "embed", "cluster", "audit", "duplicates"])
def test_to_pandas_matches_csv_output(command, classifier, labeled_directory, tmp_path):
    data = shutil.copytree(labeled_directory / "test", tmp_path / "data")
    shutil.copy(data / "dots" / "00.png", data / "down" / "copy.png")
    run_command = getattr(twinview, command)
    run_command(classifier, data, out=data / "result.csv")
    expected = pd.read_csv(data / "result.csv")
    (data / "result.csv").unlink()
    actual = run_command(classifier, data).to_pandas()
    assert len(expected) >= 2
    pd.testing.assert_frame_equal(
        actual.dropna(axis=1), expected.dropna(axis=1), check_dtype=False, check_like=True, atol=1e-3
    )


def test_to_pandas_splits_box_identifiers():
    table = CommandResult("pick", {"paths": ["a#1.jpg#xywh=1,2,3,4"]}).to_pandas()
    assert table.to_dict("records") == [{"path": "a#1.jpg", "x_min": 1, "y_min": 2, "x_max": 4, "y_max": 6}]


def test_to_pandas_keeps_columns_of_empty_table():
    assert list(CommandResult("audit", {"findings": []}).to_pandas()) == list(AuditRow.__annotations__)


def test_to_pandas_selects_table_by_key():
    result = CommandResult("evaluate", {"top1": 9, "models": [{"knn": {"top1": 1}}], "mistakes": [{"path": "a"}]})
    assert result.to_pandas().to_dict("records") == [{"knn.top1": 1}]
    assert result.to_pandas("mistakes").to_dict("records") == [{"path": "a"}]
    with pytest.raises(TwinviewError, match=r"key='top1' is not a table.*mistakes"):
        result.to_pandas("top1")


def test_to_pandas_gives_one_row_without_table():
    entries = {"images": 2, "skipped": {"a.jpg": "an empty file"}, "out": "a.csv"}
    assert CommandResult("predict", entries).to_pandas().to_dict("records") == [entries]
