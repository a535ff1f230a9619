import shutil

import numpy as np
import pytest
from helpers.csv_records import read_csv_records
from helpers.defects import PART_SHAPE, adapt_with_detector, create_part, write_parts
from helpers.synthetic_data import write_image
from PIL import ExifTags, Image

import twinview
from twinview.data.factory import load_dataset
from twinview.errors import TwinviewError

PATCH_SIZE = 16


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("anomalies") / "parts"
    write_parts(directory)
    return directory


@pytest.fixture(scope="module")
def model(parts_directory):
    return adapt_with_detector(parts_directory, parts_directory.parent)


@pytest.fixture
def small_directory(tmp_path):
    write_parts(tmp_path / "small", good_count=2, defect_count=1, seed=1, is_labeled=True)
    return tmp_path / "small"


def read_heatmap(path):
    with Image.open(path) as image:
        assert image.mode == "L"
        return np.asarray(image)


def assert_peak_is_near(heatmap, center):
    peak = np.unravel_index(heatmap.argmax(), heatmap.shape)
    assert np.abs(np.subtract(peak, center)).max() <= PATCH_SIZE


def list_heatmaps(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.png"))


def test_anomalies_csv_matches_returned_data(model, parts_directory, tmp_path):
    result = twinview.anomalies(model, parts_directory)
    twinview.anomalies(model, parts_directory, tmp_path / "scores.csv")
    rows = read_csv_records(tmp_path / "scores.csv")
    assert list(rows[0])[:3] == ["path", "anomaly_score", "is_anomalous"]
    assert [row["path"] for row in rows] == result["paths"]
    assert [np.float32(row["anomaly_score"]) for row in rows] == result["anomaly_scores"].tolist()
    assert [row["is_anomalous"] for row in rows] == ["true" if flag else "false" for flag in result["is_anomalous"]]
    assert all(image["path"].startswith("defect") and image["is_anomalous"] for image in result["highest"][:6])
    assert result["detector_source"] == "model"


def test_anomalies_false_positive_rate_moves_only_the_threshold(model, parts_directory):
    strict = twinview.anomalies(model, parts_directory)
    lenient = twinview.anomalies(model, parts_directory, false_positive_rate=0.5)
    assert lenient["anomalous_images"] > strict["anomalous_images"]
    assert lenient["anomaly_scores"].tolist() == strict["anomaly_scores"].tolist()


@pytest.mark.parametrize("false_positive_rate", [0, 1, 5, float("nan")])
def test_anomalies_rejects_invalid_false_positive_rate(false_positive_rate):
    with pytest.raises(TwinviewError, match="`false_positive_rate` must"):
        twinview.anomalies("model", "data", false_positive_rate=false_positive_rate)


def test_anomalies_fits_on_data_if_model_has_no_detector(pretrained_run_directory, parts_directory):
    encoder = twinview.load(pretrained_run_directory)
    result = twinview.anomalies(encoder, parts_directory)
    assert result["detector_source"] == "data"
    assert result["highest"][0]["path"].startswith("defect")
    assert encoder.anomaly_detector is None


def test_anomalies_reference_defines_what_is_normal(model, small_directory):
    stained_parts = [create_part(seed, "stain")[0] for seed in range(24)]
    result = twinview.anomalies(model, small_directory, reference=stained_parts)
    assert result["detector_source"] == "reference"
    assert result["anomaly_scores"].max() < twinview.anomalies(model, small_directory)["anomaly_scores"].max() / 2


def test_anomalies_heatmap_is_independent_of_other_images_and_rate(model, small_directory, tmp_path):
    twinview.anomalies(model, small_directory, heatmaps=tmp_path / "all")
    twinview.anomalies(model, small_directory / "good/good_000.png", heatmaps=tmp_path / "one", false_positive_rate=0.2)
    assert list_heatmaps(tmp_path / "all") == [f"{path}.png" for path in list_heatmaps(small_directory)]
    heatmap = read_heatmap(tmp_path / "all/good/good_000.png.png")
    np.testing.assert_allclose(heatmap, read_heatmap(tmp_path / "one/good_000.png.png").astype(int), atol=1)
    assert heatmap.max() < read_heatmap(tmp_path / "all/defect/defect_002.png.png").max()


def test_anomalies_heatmap_has_size_and_display_orientation_of_image(model, tmp_path):
    pixels, center = create_part(5, "stain")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # A viewer rotates the stored pixels clockwise.
    write_image(tmp_path / "data/rotated.jpg", np.rot90(pixels), exif=exif, quality=100)
    write_image(tmp_path / "data/large.png", pixels.repeat(2, axis=0).repeat(3, axis=1))
    twinview.anomalies(model, tmp_path / "data", heatmaps=tmp_path / "maps")
    rotated_heatmap = read_heatmap(tmp_path / "maps/rotated.jpg.png")
    large_heatmap = read_heatmap(tmp_path / "maps/large.png.png")
    assert rotated_heatmap.shape == PART_SHAPE
    assert large_heatmap.shape == (2 * PART_SHAPE[0], 3 * PART_SHAPE[1])
    assert_peak_is_near(rotated_heatmap, center)
    assert_peak_is_near(large_heatmap[::2, ::3], center)


@pytest.mark.parametrize("subdirectory", [".", "maps"])
def test_anomalies_heatmaps_inside_data_are_not_read_back(model, small_directory, subdirectory):
    first = twinview.anomalies(model, small_directory, heatmaps=small_directory / subdirectory)
    second = twinview.anomalies(model, small_directory, heatmaps=small_directory / subdirectory)
    assert second["paths"] == first["paths"]
    assert load_dataset(small_directory).classes == ["defect", "good"]


def test_anomalies_keeps_user_file_and_writes_nothing(model, small_directory, tmp_path):
    write_image(tmp_path / "maps/good/good_001.png.png", create_part(0)[0])
    with pytest.raises(TwinviewError, match="was not written there by twinview"):
        twinview.anomalies(model, small_directory, tmp_path / "scores.csv", heatmaps=tmp_path / "maps")
    assert list_heatmaps(tmp_path / "maps") == ["good/good_001.png.png"]
    assert not (tmp_path / "scores.csv").exists()


def test_anomalies_never_replaces_reference_image(model, small_directory, tmp_path):
    write_image(tmp_path / "reference/good/good_001.png.png", create_part(0)[0])
    directory = tmp_path / "reference"
    with pytest.raises(TwinviewError, match="is an input"):
        twinview.anomalies(model, small_directory, reference=directory, heatmaps=directory, overwrite=True)


def test_anomalies_names_in_memory_heatmaps_by_index(model, tmp_path):
    twinview.anomalies(model, [create_part(0)[0], Image.fromarray(create_part(1)[0])], heatmaps=tmp_path)
    assert list_heatmaps(tmp_path) == ["0.png", "1.png"]


def test_anomalies_lists_unreadable_file_and_names_other_heatmaps_correctly(model, small_directory, tmp_path):
    (small_directory / "broken.png").write_bytes(b"not an image")
    shutil.copy(small_directory / "good/good_000.png", small_directory / "=1+1.png")
    result = twinview.anomalies(model, small_directory, tmp_path / "scores.csv", heatmaps=tmp_path / "maps")
    assert list(result["skipped"]) == ["broken.png"]
    assert read_csv_records(tmp_path / "scores.csv")[0]["path"] == "'=1+1.png"
    assert list_heatmaps(tmp_path / "maps") == [f"{path}.png" for path in load_dataset(tmp_path / "scores.csv").paths]
