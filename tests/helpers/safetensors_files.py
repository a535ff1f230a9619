"""Raw access to safetensors files, without twinview's key maps."""

import safetensors
import safetensors.torch


def read_safetensors(path):
    """Return a file's tensors and its metadata, under their on-disk names."""
    with safetensors.safe_open(path, "pt") as file:
        return safetensors.torch.load_file(path), file.metadata()
