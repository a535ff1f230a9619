import numpy as np
import pyarrow.parquet
import pytest
import torch
from helpers.csv_records import read_csv_records
from helpers.synthetic_data import create_smooth_image, write_image, write_smooth_images

import twinview
from twinview import TwinviewError


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Six images, the last of which has a name that a spreadsheet would evaluate."""
    directory = write_smooth_images(tmp_path_factory.mktemp("embed"), 5)
    write_image(directory / "=cmd.png", create_smooth_image(9))
    return directory


@pytest.fixture(scope="module")
def expected_result(pretrained_run_directory, data_directory):
    return twinview.embed(pretrained_run_directory, data_directory)


@pytest.fixture(scope="module")
def csv_records(pretrained_run_directory, data_directory, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("embed-csv") / "out.csv"
    twinview.embed(pretrained_run_directory, data_directory, output_path)
    return read_csv_records(output_path)


def test_embed_npz_matches_the_returned_embeddings(pretrained_run_directory, data_directory, expected_result, tmp_path):
    twinview.embed(pretrained_run_directory, data_directory, tmp_path / "out.npz")
    archive = np.load(tmp_path / "out.npz")
    assert archive["paths"].tolist() == expected_result["paths"]
    assert archive["embeddings"].dtype == np.float32
    np.testing.assert_array_equal(archive["embeddings"], expected_result["embeddings"])


def test_embed_parquet_matches_the_returned_embeddings(
    pretrained_run_directory, data_directory, expected_result, tmp_path
):
    twinview.embed(pretrained_run_directory, data_directory, tmp_path / "out.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["path"] == expected_result["paths"]
    np.testing.assert_array_equal(np.float32(table["embedding"]), expected_result["embeddings"])


def test_embed_csv_matches_the_returned_embeddings(csv_records, expected_result):
    embeddings = np.float32([list(record.values())[1:-1] for record in csv_records])
    np.testing.assert_array_equal(embeddings, expected_result["embeddings"])


def test_embed_csv_escapes_a_path_that_looks_like_a_formula(csv_records):
    assert csv_records[-1]["path"] == "'=cmd.png"


def test_embed_layer_z_has_the_projection_dimension(pretrained_run_directory, data_directory):
    assert twinview.embed(pretrained_run_directory, data_directory, layer="z")["embeddings"].shape == (6, 128)


def test_encoder_embed_matches_forward_on_a_preprocessed_image(pretrained_run_directory):
    encoder = twinview.load(pretrained_run_directory)
    image = create_smooth_image(0, 16, 16)
    with torch.no_grad():
        expected = encoder(torch.tensor(image).permute(2, 0, 1)[None] / 255)
    np.testing.assert_allclose(encoder.embed(image), expected, atol=1e-5)


def test_embed_refuses_to_overwrite_its_input_manifest(pretrained_run_directory, tmp_path):
    manifest_path = write_smooth_images(tmp_path, 1) / "manifest.csv"
    manifest_path.write_text("path\n000.png\n")
    with pytest.raises(TwinviewError, match="an input of this command"):
        twinview.embed(pretrained_run_directory, manifest_path, manifest_path)
