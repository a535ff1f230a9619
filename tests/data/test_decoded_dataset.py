import numpy as np
import pytest
from helpers.synthetic_data import create_smooth_image, write_smooth_images

from twinview import TwinviewError
from twinview.data import decoded_dataset
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing

# This is the shape of the synthetic images, so their pixels are unchanged.
PREPROCESSING = Preprocessing(24, 32, 3)


@pytest.fixture
def on_demand_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded_dataset, "get_available_memory_bytes", lambda: 0)
    return load_decoded_dataset(load_dataset(write_smooth_images(tmp_path, 3)), PREPROCESSING, use_cache=False)


def test_decoded_dataset_decodes_on_demand_without_memory(on_demand_dataset):
    np.testing.assert_array_equal(on_demand_dataset[np.array([2, 0])], [create_smooth_image(2), create_smooth_image(0)])


def test_decoded_dataset_reports_file_deleted_after_loading(on_demand_dataset, tmp_path):
    (tmp_path / "001.png").unlink()
    with pytest.raises(TwinviewError, match=r"001\.png is no longer readable"):
        on_demand_dataset[np.arange(3)]


def test_select_subset_keeps_source_indices(tmp_path):
    write_smooth_images(tmp_path, 4)
    (tmp_path / "001.png").write_bytes(b"")
    dataset = load_decoded_dataset(load_dataset(tmp_path), PREPROCESSING)
    assert dataset.select_subset(np.array([2, 1])).source_indices.tolist() == [3, 2]


def test_load_decoded_dataset_truncates_warning(tmp_path, caplog):
    write_smooth_images(tmp_path, 12)
    for index in range(12):
        (tmp_path / f"empty{index}.png").touch()
    load_decoded_dataset(load_dataset(tmp_path), PREPROCESSING)
    assert caplog.text.count("an empty file") == 10
    assert "and 2 more" in caplog.text
