"""Replacements for every function that downloads weights or datasets, so that no request is sent."""

from unittest.mock import Mock

import huggingface_hub
import timm
import torchvision


def mock_downloads(monkeypatch, cache_root):
    """Install one failing mock for all downloads, with empty caches below `cache_root` and HF_HUB_OFFLINE unset."""
    download = Mock(side_effect=OSError("download is mocked"))
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    monkeypatch.setattr(timm.models._hub, "download_url_to_file", download)
    monkeypatch.setattr(torchvision.datasets.utils, "_get_redirect_url", download)
    monkeypatch.setattr(torchvision.datasets.utils, "_urlretrieve", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache_root / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("TORCH_HOME", str(cache_root / "torch"))
    monkeypatch.setenv("TWINVIEW_CACHE", str(cache_root / "cache"))
    return download


def enable_offline_mode(monkeypatch):
    """Act as if HF_HUB_OFFLINE were set. The Hub client reads that variable only on import."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
