"""Loading of pretrained weights. Every download function is mocked, so no request is sent."""

import json
import re

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from helpers.encoders import save_timm_model
from helpers.mock_downloads import enable_offline_mode, mock_downloads
from helpers.synthetic_data import create_smooth_image
from PIL import Image

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.models import pretrained
from twinview.models.embedding import decode_dataset
from twinview.models.weights_cache import PINNED_REVISIONS

pytestmark = pytest.mark.default_environment

HUB_MODEL = "test_resnet.r160_in1k"
URL_MODEL = "legacy_seresnet18.in1k"  # Its weights have a `url` and no `hf_hub_id`.
COMMIT = "1234abcd" * 5


@pytest.fixture(autouse=True)
def download(monkeypatch, tmp_path):
    return mock_downloads(monkeypatch, tmp_path)


@pytest.fixture
def offline_mode(monkeypatch, download):
    enable_offline_mode(monkeypatch)


@pytest.fixture(scope="module")
def botnet_name(tmp_path_factory):
    """A model whose weights load only at its native size."""
    directory = tmp_path_factory.mktemp("botnet")
    save_timm_model("botnet26t_256", directory)
    return f"local-dir:{directory}"


@pytest.fixture
def halonet_name(tmp_path):
    """A model whose weights load at any size, but whose forward pass needs the native one."""
    save_timm_model("halonet26t", tmp_path / "halonet")
    return f"local-dir:{tmp_path / 'halonet'}"


def save_to_hub_cache(cache_root, commit):
    """Cache random weights for HUB_MODEL as the head of `main`, and return the model."""
    repository = cache_root / "hub" / f"models--timm--{HUB_MODEL}"
    model = save_timm_model("test_resnet", repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return model


@pytest.mark.parametrize("name", [pretrained.DINOV2_SMALL, pretrained.DINOV2_BASE, pretrained.MOBILENETV4_SMALL])
def test_default_weights_are_pinned_to_commit(name):
    assert re.fullmatch("[0-9a-f]{40}", PINNED_REVISIONS[timm.get_pretrained_cfg(name).hf_hub_id])


@pytest.mark.parametrize("name", [pretrained.MOBILENETV4_SMALL, "mobilenetv4_conv_small"])
def test_load_downloads_pinned_revision(download, name):
    with pytest.raises(TwinviewError, match="download is mocked"):
        twinview.load(name)
    requested_revisions = {call.kwargs["revision"] for call in download.call_args_list}
    assert requested_revisions == {PINNED_REVISIONS[f"timm/{pretrained.MOBILENETV4_SMALL}"]}


def test_load_prefers_pinned_revision_to_cached_main(download, tmp_path, monkeypatch):
    monkeypatch.setitem(PINNED_REVISIONS, f"timm/{HUB_MODEL}", COMMIT)
    expected = save_to_hub_cache(tmp_path, COMMIT)
    save_to_hub_cache(tmp_path, "f" * 40)
    assert torch.equal(twinview.load(HUB_MODEL).backbone.conv1[0].weight, expected.conv1[0].weight)
    download.assert_not_called()


@pytest.mark.parametrize("name", [HUB_MODEL, f"hf-hub:timm/{HUB_MODEL}", f"hf-hub:timm/{HUB_MODEL}@{COMMIT}"])
def test_load_sends_no_request_for_cached_weights(download, tmp_path, caplog, name):
    expected = save_to_hub_cache(tmp_path, COMMIT)
    assert torch.equal(twinview.load(name).backbone.conv1[0].weight, expected.conv1[0].weight)
    assert "Downloading" not in caplog.text
    download.assert_not_called()


def test_load_announces_size_and_license_of_download(caplog):
    with pytest.raises(TwinviewError, match="download is mocked"):
        twinview.load(pretrained.DINOV2_SMALL)
    assert "from huggingface.co, once: 88 MB, license apache-2.0" in caplog.text


def test_load_announces_host_of_url_weights(caplog):
    with pytest.raises(TwinviewError, match="download is mocked"):
        twinview.load(URL_MODEL)
    assert f"Downloading {URL_MODEL} from github.com" in caplog.text


def test_load_offline_names_cause_of_missing_hub_weights(offline_mode, download, caplog):
    download.side_effect = huggingface_hub.hf_hub_download  # The real client, which is offline.
    with pytest.raises(TwinviewError, match="not cached, and HF_HUB_OFFLINE is set"):
        twinview.load(HUB_MODEL)
    assert "Downloading" not in caplog.text


def test_load_offline_does_not_download_url_weights(offline_mode, download):
    assert not pretrained.has_pretrained_weights(URL_MODEL)
    with pytest.raises(TwinviewError, match="HF_HUB_OFFLINE"):
        twinview.load(URL_MODEL)
    download.assert_not_called()


def test_load_offline_reads_cached_url_weights(offline_mode, download, tmp_path):
    expected = timm.create_model(URL_MODEL)
    checkpoint_directory = tmp_path / "torch" / "hub" / "checkpoints"
    checkpoint_directory.mkdir(parents=True)
    torch.save(expected.state_dict(), checkpoint_directory / timm.get_pretrained_cfg(URL_MODEL).url.rpartition("/")[2])
    assert pretrained.has_pretrained_weights(URL_MODEL)
    assert torch.equal(twinview.load(URL_MODEL).backbone.layer0.conv1.weight, expected.layer0.conv1.weight)
    download.assert_not_called()


def test_are_weights_available_when_download_is_allowed():
    assert pretrained.are_weights_available(HUB_MODEL)


def test_has_pretrained_weights_ignores_cached_absence(offline_mode, tmp_path):
    marker = tmp_path / "hub" / f"models--timm--{HUB_MODEL}" / ".no_exist" / "main" / "model.safetensors"
    marker.parent.mkdir(parents=True)
    marker.touch()
    assert not pretrained.has_pretrained_weights(HUB_MODEL)


@pytest.mark.parametrize("name_fixture", ["botnet_name", "halonet_name"])
def test_load_falls_back_to_native_size_of_fixed_size_model(request, name_fixture):
    config = twinview.load(request.getfixturevalue(name_fixture)).spec
    assert config.image_size == 256
    assert not config.accepts_any_size


def test_load_names_native_size_if_requested_size_does_not_fit(botnet_name):
    with pytest.raises(TwinviewError, match=r"do not fit .?image_size=128.* Set .?image_size=256"):
        twinview.load(botnet_name, image_size=128)


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_pretrained_preprocessing_matches_timm_transform(tmp_path, crop_mode):
    data_config = {"input_size": [3, 32, 32], "crop_pct": 0.8, "crop_mode": crop_mode, "interpolation": "bicubic"}
    save_timm_model("test_resnet", tmp_path, num_classes=0)
    config = {"architecture": "test_resnet", "num_classes": 0, "pretrained_cfg": data_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    image = create_smooth_image(0, 60, 150)
    expected = timm.data.create_transform(**data_config, normalize=False)(Image.fromarray(image)).permute(1, 2, 0)
    decoded = decode_dataset(twinview.load(f"local-dir:{tmp_path}", fit="crop"), load_dataset([image]))
    np.testing.assert_allclose(decoded[np.arange(1)][0].astype(int), expected, atol=2)
