"""The rules that decide which labels are classes, tested through a manifest."""

import pytest
from helpers.dataset_files import load_label_column

from twinview import TwinviewError
from twinview.data.factory import load_dataset

MEASUREMENTS = [
    pytest.param([*range(79)], id="unique"),
    pytest.param([*range(18, 97), *range(18, 97), *[40] * 9, "unknown"], id="ages"),
    pytest.param([index / 4 for index in range(30)] * 3, id="fractions"),
]


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param(["scab", "rust", "scab rust"], id="space"),
        pytest.param(["a;b", "c;d"], id="semicolon"),
        pytest.param(["cat, dog", "dog, fox", "cat, fox"], id="comma"),
        pytest.param(["healthy", '["scab", "rust"]'], id="json"),
        pytest.param(
            [f"clear wood {tags}" for tags in ("", "road", "lake", "road lake", "road farm", "farm")], id="never_alone"
        ),
    ],
)
def test_multi_label_cells_are_rejected(tmp_path, cells):
    with pytest.raises(TwinviewError, match="several labels"):
        load_label_column(tmp_path, cells).select_labeled_images()


@pytest.mark.parametrize("cell", ["cat;dog", "cat|fox", "dog?"])
def test_multi_label_error_names_line_and_value(tmp_path, cell):
    images = load_label_column(tmp_path, ["cat", "dog", cell])
    assert f"labels.csv, line 4: {cell!r} looks like several labels or an uncertain one" in images.label_error


@pytest.mark.parametrize("values", MEASUREMENTS)
def test_measurements_are_rejected(tmp_path, values):
    with pytest.raises(TwinviewError, match=r"measurements.*`classes`"):
        load_label_column(tmp_path, values).select_labeled_images()


@pytest.mark.parametrize("values", MEASUREMENTS)
def test_measurements_are_accepted_with_class_list(tmp_path, values):
    (tmp_path / "classes.txt").write_text("\n".join(map(str, values)))
    images = load_dataset(load_label_column(tmp_path, values), tmp_path / "classes.txt")
    assert len(images.select_labeled_images().classes) == len(set(values))


@pytest.mark.parametrize(
    "values",
    [
        pytest.param([*range(100)] * 2 + [7] * 9, id="indices"),
        pytest.param([*range(5000, 9000, 100)] * 2, id="balanced"),
        pytest.param([0.0, 0.33, 0.67, 1.0], id="grades"),
        pytest.param([-10, -2, 2, 10], id="signed"),
    ],
)
def test_numeric_classes_are_in_numeric_order(tmp_path, values):
    expected = list(map(str, sorted(set(values))))
    assert load_label_column(tmp_path, values).select_labeled_images().classes == expected
