import numpy as np
import pytest
from helpers.csv_records import read_csv_records
from helpers.synthetic_data import create_smooth_image

import twinview
from twinview import TwinviewError


@pytest.fixture(scope="module")
def cluster_result(pretrained_run_directory, labeled_directory):
    return twinview.cluster(pretrained_run_directory, labeled_directory, count=4)


def test_cluster_assigns_every_image(cluster_result):
    assert len(set(cluster_result["paths"])) == len(cluster_result["clusters"]) == 90


def test_cluster_numbers_clusters_from_one_by_descending_size(cluster_result):
    assert np.bincount(cluster_result["clusters"]).tolist() == [0, *sorted(cluster_result["sizes"], reverse=True)]


def test_cluster_csv_matches_the_returned_assignments(
    pretrained_run_directory, labeled_directory, cluster_result, tmp_path
):
    twinview.cluster(pretrained_run_directory, labeled_directory, tmp_path / "out.csv", count=4)
    rows = [(record["path"], int(record["cluster"])) for record in read_csv_records(tmp_path / "out.csv")]
    assert rows == list(zip(cluster_result["paths"], cluster_result["clusters"], strict=True))


@pytest.mark.parametrize("count", [0, 1, 91])
def test_cluster_rejects_a_count_out_of_range(pretrained_run_directory, labeled_directory, count):
    with pytest.raises(TwinviewError, match=f"count={count} is out of range.* 90"):
        twinview.cluster(pretrained_run_directory, labeled_directory, count=count)


def test_cluster_rejects_a_single_image(pretrained_run_directory):
    with pytest.raises(TwinviewError, match="at least 2 images"):
        twinview.cluster(pretrained_run_directory, [create_smooth_image()])


def test_cluster_rejects_a_labeling_page_for_images_in_memory(pretrained_run_directory, tmp_path):
    with pytest.raises(TwinviewError, match=r"out=.*clusters\.html.* in memory"):
        twinview.cluster(pretrained_run_directory, [create_smooth_image()] * 3, tmp_path / "clusters.html")
