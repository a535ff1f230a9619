from dataclasses import replace

import pytest
from helpers.probe_data import create_label_only_dataset

from twinview import TwinviewError
from twinview.errors import use_command_line_syntax
from twinview.evaluation.inferred_labels import (
    format_inferred_label_advice,
    remove_inferred_labels,
    select_ground_truth_images,
)


def create_dataset(labels, inferred_paths):
    return replace(create_label_only_dataset(list(labels)), cluster_labeled_paths=frozenset(inferred_paths))


def test_remove_inferred_labels_keeps_their_images(caplog):
    assert remove_inferred_labels(create_dataset("abab", {"0"})).labels == [None, "b", "a", "b"]
    assert "has 1 label inferred from cluster names" in caplog.text


def test_select_ground_truth_images_drops_inferred_labels():
    assert select_ground_truth_images(create_dataset("abab", {"0"})).paths == ["1", "2", "3"]


def test_select_ground_truth_images_requires_two_classes():
    with pytest.raises(TwinviewError, match="The other labels have 1 class"):
        select_ground_truth_images(create_dataset("abab", {"0", "2"}))


def test_inferred_label_advice_uses_the_syntax_of_the_caller():
    assert "label_column='label'" in format_inferred_label_advice()
    with use_command_line_syntax():
        assert "--label-column label" in format_inferred_label_advice()
