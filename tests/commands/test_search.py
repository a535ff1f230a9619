import numpy as np
import pytest
import torch
from helpers.synthetic_data import create_smooth_image, write_image, write_smooth_images
from PIL import Image

import twinview

CELL_SIZE = 96


@pytest.fixture
def data_directory(tmp_path):
    return write_smooth_images(tmp_path / "data", 12)


@pytest.fixture
def query_path(tmp_path):
    """A JPEG of the dataset's image 007.png."""
    return write_image(tmp_path / "query.jpg", create_smooth_image(7))


@pytest.fixture
def search_matches(pretrained_run_directory, data_directory, query_path):
    def get_matches(**options):
        (result,) = twinview.search(pretrained_run_directory, data_directory, query_path, **options)["results"]
        return result["matches"]

    return get_matches


def test_search_ranks_by_cosine_similarity(pretrained_run_directory, data_directory, query_path, search_matches):
    encoder = twinview.load(pretrained_run_directory)
    embeddings = torch.tensor(encoder.embed(data_directory))
    expected = torch.cosine_similarity(embeddings, torch.tensor(encoder.embed(query_path))).topk(4)
    matches = search_matches(top=4)
    assert [match["path"] for match in matches] == [f"{index:03}.png" for index in expected.indices]
    assert [match["similarity"] for match in matches] == pytest.approx(expected.values.tolist(), abs=1e-4)


def test_search_finds_the_source_of_a_recompressed_query(search_matches):
    assert search_matches(top=1)[0]["path"] == "007.png"


def test_search_grid_has_a_cell_for_the_query_and_each_match(search_matches, tmp_path):
    search_matches(top=4, out=tmp_path / "grid.png")
    width, height = Image.open(tmp_path / "grid.png").size
    assert (width // CELL_SIZE, height // CELL_SIZE) == (5, 1)


def test_search_reuses_cached_embeddings(search_matches, embedded_image_counts):
    expected = search_matches(top=4)
    embedded_image_counts.clear()
    assert search_matches(top=4) == expected
    assert embedded_image_counts == []


def test_search_embeds_only_added_images(search_matches, data_directory, query_path, embedded_image_counts):
    earlier_matches = search_matches(top=4)
    embedded_image_counts.clear()
    write_image(data_directory / "000-added.png", np.asarray(Image.open(query_path)))
    best_match, *other_matches = search_matches(top=5)
    assert embedded_image_counts == [1]
    assert best_match["path"] == "000-added.png"
    assert other_matches == [pytest.approx(match) for match in earlier_matches]
