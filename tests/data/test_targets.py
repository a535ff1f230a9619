"""Reading of labels as classes, tags or numbers."""

import re

import numpy as np
import pytest
from helpers.dataset_files import create_files, load_label_column, load_manifest_text, write_manifest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinview import TwinviewError
from twinview.data.class_names import get_name_rules
from twinview.data.factory import load_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.label_format import NO_TAGS, format_tags, format_value
from twinview.data.readers.label_parsing import assign_label_cells, assign_labels
from twinview.data.targets import infer_task, parse_targets
from twinview.utils.csv_io import RowLocations

FRACTIONS = [index + 0.5 for index in range(12)]
TAG_LABELS = ["cat;dog", "dog", NO_TAGS, None]


def create_dataset(values):
    return assign_labels(ImageDataset.from_paths("values", [f"{index}.png" for index in range(len(values))]), values)


def create_declared_dataset(labels, task):
    dataset = ImageDataset.from_paths("values", [f"{index}.png" for index in range(len(labels))])
    return assign_label_cells(dataset, RowLocations("values", dataset.paths), labels, task)


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param(["dog; cat", "dog;", "none", ""], id="semicolons"),
        pytest.param(["cat|dog|cat", "dog", "(None)", "?"], id="bars"),
        pytest.param(['["dog", "cat"]', '["dog"]', "[]", ""], id="json"),
        pytest.param(["['dog', 'cat']", "['dog']", "[]", "nan"], id="python"),
        pytest.param(["['dog' 'cat']", "['dog']", "[]", ""], id="numpy"),
        pytest.param(["{dog,cat}", "[dog]", "{}", "unlabeled"], id="unquoted"),
        pytest.param(['{"choices": ["cat", "dog"]}', "dog", "no tags", ""], id="label_studio_csv"),
    ],
)
def test_parse_targets_infers_tags_from_cells(tmp_path, cells):
    targets = parse_targets(load_label_column(tmp_path, cells))
    assert (targets.task, targets.names, targets.dataset.labels) == ("multi-label", ["cat", "dog"], TAG_LABELS)
    np.testing.assert_array_equal(targets.values, [[1, 1], [0, 1], [0, 0], [np.nan, np.nan]])
    assert targets.is_labeled.tolist() == [True, True, True, False]


def test_parse_targets_infers_tags_from_indicator_columns(tmp_path):
    dataset = load_manifest_text(tmp_path, "id,dog,cat,grade\na,1,TRUE,3\nb,1.0,,2\nc,0,0,0\nd,,,1")
    assert parse_targets(dataset).dataset.labels == TAG_LABELS


def test_parse_targets_reads_named_indicator_columns(tmp_path):
    path = write_manifest(tmp_path / "a.csv", ["id", "cat", "dog"], [["a", "x", "yes"], ["b", "", "no"]])
    assert parse_targets(load_dataset(path, label_column=["cat", "dog"])).dataset.labels == ["cat;dog", NO_TAGS]
    assert parse_targets(load_dataset(path, label_column="dog"), "multi-label").dataset.labels == ["dog", NO_TAGS]


def test_parse_targets_does_not_drop_indicator_column_with_typo(tmp_path):
    dataset = load_manifest_text(tmp_path, "id,cat,dog,fox\na,1,1,0\nb,0,1,l\nc,0,0,1\nd,1,0,0")
    with pytest.raises(TwinviewError, match="line 3 has 'l' in 'fox'"):
        parse_targets(dataset)


def test_parse_targets_reads_multi_hot_vectors():
    dataset = create_dataset(list(np.array([[1, 0, 1], [0, 0, 1], [0, 0, 0]], np.float32)))
    assert parse_targets(dataset).dataset.labels == ["0;2", "2", NO_TAGS]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        pytest.param(["cat, hot dog", "cat", "fox"], ["cat;hot dog", "cat", "fox"], id="commas"),
        pytest.param(["scab rust", "scab", "rust"], ["rust;scab", "scab", "rust"], id="spaces"),
        pytest.param(["a;b", "a, b", "Lyon, France"], ["a;b", "a;b", "Lyon, France"], id="mixed_separators"),
        pytest.param(["hot dog;hot", "dog"], ["hot;hot dog", "dog"], id="tag_with_space"),
        pytest.param(["1;2", "1.0", "10;2"], ["1;2", "1", "2;10"], id="integers"),
        pytest.param(['["cat"]', "[]"], ["cat", NO_TAGS], id="at_most_one_tag"),
    ],
)
def test_parse_targets_splits_cells_of_stated_tags(cells, expected):
    assert parse_targets(create_dataset(cells), "multi-label").dataset.labels == expected


@pytest.mark.parametrize(
    ("cell", "pattern"),
    [
        ("cat;dog?", "line 4: 'cat;dog\\?'.*uncertain"),
        ("cat;none", "line 4.*contradicts"),
        ('[["cat"], "dog"]', "line 4.*not a tag's name"),
        ("Dog;fox", "'(dog|Dog)' differ only in letter case"),
    ],
)
def test_parse_targets_rejects_invalid_tags(tmp_path, cell, pattern):
    with pytest.raises(TwinviewError, match=pattern):
        parse_targets(load_label_column(tmp_path, ["cat;dog", "cat", cell]), "multi-label")


def test_parse_targets_explains_that_empty_cell_is_unlabeled(tmp_path, caplog):
    parse_targets(load_label_column(tmp_path, ["cat;dog", "cat", ""]))
    assert f"no tag, write {NO_TAGS}" in caplog.text


def test_parse_targets_orders_columns_by_given_names():
    targets = parse_targets(create_dataset(["cat;fox", "hot dog"]), "multi-label", ["hot dog", "cat", "dog"])
    assert targets.values.tolist() == [[0, 1, 0], [1, 0, 0]]
    assert targets.unknown_names == ["fox"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        pytest.param(["1.5", "-2e-3", "+3", ".5"], [1.5, -0.002, 3, 0.5], id="plain"),
        pytest.param(["1,5", "1,250", "1.234,5", "2.000"], [1.5, 1.25, 1234.5, 2000], id="decimal_commas"),
        pytest.param(["1,250", "1,234.5", "1.250"], [1250, 1234.5, 1.25], id="thousands_commas"),
        pytest.param(["1\xa0234,5", "1'000", "−2", "0,125"], [1234.5, 1000, -2, 0.125], id="other_separators"),
        pytest.param(["1.250", "2"], [1.25, 2], id="three_decimals"),
        pytest.param(["12.5 mm²", "3mm²"], [12.5, 3], id="unit"),
        pytest.param(["50%", "12,5 %"], [50, 12.5], id="percent"),
        pytest.param(["$3", "$4.50"], [3, 4.5], id="currency"),
        pytest.param(["2", "NaN", "NA", "", "#DIV/0!", "None"], [2, *[np.nan] * 5], id="missing_values"),
        pytest.param(["-1", "-2", "0"], [-1, -2, 0], id="signed_scale"),
        pytest.param(["-999", "2"], [np.nan, 2], id="fill_value"),
    ],
)
def test_parse_targets_reads_numbers(tmp_path, cells, expected):
    targets = parse_targets(load_label_column(tmp_path, cells), "regression")
    np.testing.assert_array_equal(targets.values, expected)


@pytest.mark.parametrize(
    ("cells", "pattern"),
    [
        (["2", "1,250"], "line 3: '1,250' could be 1.25 or 1250"),
        (["2.5", "1,250"], "line 3: '1,250' could be"),
        (["2,5", "1.250"], "line 3: '1.250' could be"),
        (["2,5", "2.5", "1.250"], "line 4: '1.250' could be"),
        (["5 mm", "6 mm", "2 cm"], "line 4: '2 cm' does not have the same unit as '5 mm'"),
        (["0.5", "0.2", "50%"], "line 4: '50%' does not have the same unit"),
        *[(["1", cell], "line 3.*not one finite number") for cell in ("inf", "1e999", "<0.5", "3-4", "1.2.3", "2 3")],
    ],
)
def test_parse_targets_rejects_invalid_numbers(tmp_path, cells, pattern):
    with pytest.raises(TwinviewError, match=pattern):
        parse_targets(load_label_column(tmp_path, cells), "regression")


def test_parse_targets_keeps_minus_one_only_if_task_is_declared(tmp_path, caplog):
    dataset = load_manifest_text(tmp_path, "path,label,label_task\na,-1,regression\nb,2,")
    assert parse_targets(dataset).values.tolist() == [-1, 2]
    assert not caplog.text
    assert parse_targets(load_label_column(tmp_path, ["-1", "2"]), "regression").dataset.labels == [None, "2"]
    assert "line 2: '-1' is the only negative value" in caplog.text


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param([0, 1, 2, 3, 4], "single-label", id="class_ids"),
        pytest.param([0, 0.33, 0.67, 1], "single-label", id="grades"),
        pytest.param([[0, 1], [1, 0]], "single-label", id="one_hot_vectors"),
        pytest.param([f"{value} {'cdfghjklmnpq'[int(value)]}at" for value in FRACTIONS], "single-label", id="numbered"),
        pytest.param(FRACTIONS, "regression", id="fractions"),
        pytest.param([f"{value} kg".replace(".", ",") for value in FRACTIONS], "regression", id="fractions_with_unit"),
        pytest.param(list(range(100, 200, 3)), None, id="distinct_integers"),
        pytest.param(["cat", "dog"] * 20 + ["cat;dog"], None, id="one_combination"),
        pytest.param(["cat", "dog", "cat dog"], None, id="space_delimited"),
        pytest.param(["tench; Tinca", "ray; Raja"], None, id="synonyms"),
        pytest.param([None, None], None, id="no_labels"),
    ],
)
def test_infer_task_decides_only_without_doubt(values, expected):
    assert infer_task(create_dataset(values)) == expected


@pytest.mark.parametrize("text", ["id,cat,dog\na,1,0\nb,0,1\nc,0,0", "id,label\na,cat\nb,dog\nc,cat dog"])
def test_parse_targets_names_choices_in_doubt(tmp_path, text):
    with pytest.raises(TwinviewError, match=r"line 4.*`task` to single-label.*multi-label.*regression"):
        parse_targets(load_manifest_text(tmp_path, text))


def test_parse_targets_confirms_classes_by_task_but_not_by_model():
    dataset = create_dataset(["cat", "dog", "cat dog"])
    assert parse_targets(dataset, "single-label").names == ["cat", "cat dog", "dog"]
    with pytest.raises(TwinviewError, match="several labels"):
        parse_targets(dataset, "single-label", ["cat", "dog"])


@pytest.mark.parametrize(
    "text",
    [
        "id,label\na,cat\nb,cat;dog",
        "id,cat,dog\na,1,0\nb,0,0",
        "id,label,label_task\na,cat,multi-label\nb,(none),multi-label",
    ],
)
def test_parse_targets_never_reads_tags_as_classes(tmp_path, text):
    with pytest.raises(TwinviewError):
        parse_targets(load_manifest_text(tmp_path, text), "single-label")


def test_parse_targets_raises_error_that_no_task_resolves(tmp_path):
    with pytest.raises(TwinviewError, match="no column named label"):
        parse_targets(load_manifest_text(tmp_path, "path,age\na.png,3\n"), "regression")


def test_parse_targets_reads_directory_names_as_numbers(tmp_path):
    dataset = load_dataset(create_files(tmp_path, "0.5/a.png", "2/b.png"))
    assert parse_targets(dataset, "regression").values.tolist() == [0.5, 2]


def test_parse_targets_reads_tags_of_several_metadata_files(tmp_path):
    for split, labels in (("train", [["cat", "dog"], ["dog"]]), ("test", [[], ["cat"]])):
        create_files(tmp_path / split, "a.png", "b.png")
        write_manifest(
            tmp_path / split / "metadata.jsonl", ["file_name", "labels"], zip(["a.png", "b.png"], labels, strict=True)
        )
    assert parse_targets(load_dataset(tmp_path)).dataset.labels == [NO_TAGS, "cat", "cat;dog", "dog"]


@pytest.mark.parametrize(
    ("text", "task", "expected"),
    [
        ("path,label,unfamiliar,p(a),p(b)\n1,a,false,0.9,0.1\n2,,false,0.1,0.2", "multi-label", ["a", NO_TAGS]),
        ("path,label,unfamiliar,p(a),p(b)\n1,a,false,0.9,0.1\n2,,false,0.5,0.5", "single-label", ["a", None]),
        ("path,value,lower,upper,unfamiliar\n1,-1,-2,0,false\n2,3.0,2,4,false", "regression", ["-1", "3"]),
    ],
)
def test_parse_targets_reads_output_of_predict(tmp_path, caplog, text, task, expected):
    targets = parse_targets(load_manifest_text(tmp_path, text))
    assert (targets.task, targets.dataset.labels, targets.dataset.has_predicted_labels) == (task, expected, True)
    assert not caplog.text


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_format_value_reads_back_exactly(values):
    dataset = create_declared_dataset(list(map(format_value, values)), "regression")
    assert parse_targets(dataset).values.tolist() == values


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sets(st.text("ab ,;|?-([{}])'\"", min_size=1, max_size=5), min_size=1, max_size=4), st.booleans())
def test_name_rules_accept_only_names_that_read_back(names, has_tags):
    task = "multi-label" if has_tags else "single-label"
    patterns = [re.compile(rule["pattern"], re.IGNORECASE | re.DOTALL) for rule in get_name_rules(task)]
    labels = [name for name in names if name == name.strip() and not any(rule.fullmatch(name) for rule in patterns)]
    if has_tags:
        labels.append(format_tags(labels))
    assert parse_targets(create_declared_dataset(labels, task)).dataset.labels == labels
