"""Images for export tests, and ways to run an export."""

import re
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import tifffile
import timm
import torch

from twinview.exporters.onnx_preprocessing import build_preprocessing_graph

GDAL_NODATA_TAG = 42113


def create_noise_image(height, width):
    """Create an 8-bit RGB image of uniform noise, in which any resampling difference is visible."""
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def write_geotiff(path, pixels, no_data=None):
    """Write (H, W, C) pixels as planes, with the top rows missing if `no_data` is set, and return `path`."""
    planes = pixels.transpose(2, 0, 1).copy()
    tags = []
    if no_data is not None:
        planes[:, :8] = no_data
        tags = [(GDAL_NODATA_TAG, "s", 0, str(no_data), True)]
    tifffile.imwrite(path, planes, photometric="minisblack", planarconfig="separate", extratags=tags)
    return path


def run_usage_code(result, image_path=None):
    """Run an export's usage code, optionally on another file than its example, and return its variables."""
    code = result["load_with"]
    if image_path is not None:
        code = re.sub(r"(?m)^path = .*$", lambda _: f"path = {str(image_path)!r}", code)
    namespace = {}
    with mock.patch.object(sys, "path", sys.path.copy()):
        exec(code, namespace)
    return namespace


def run_without_twinview(code):
    """Run code in a process that can import neither twinview nor torch, and return its output."""
    prelude = "import sys; sys.modules['twinview'] = sys.modules['torch'] = None\n"
    process = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def run_onnx_file(path, images):
    """Return all outputs of an ONNX file for one batch."""
    return onnxruntime.InferenceSession(path).run(None, {"images": images})


def create_onnx_preprocessor(preprocessing, dtype):
    """Return a function that runs the ONNX preprocessing on a batch (1, H, W, C), and returns (S, S, C)."""
    graph = build_preprocessing_graph(preprocessing, np.dtype(dtype), "images", "preprocessed")
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 20)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda images: session.run(None, {"images": images})[0][0].transpose(1, 2, 0)


def assert_timm_export_matches(encoder, export_directory):
    """Assert that the export, as timm loads it, gives the encoder's output, without relying on `export`'s own check."""
    exported = timm.create_model(f"local-dir:{export_directory}", pretrained=True).eval()
    shape = (2, encoder.spec.bands, encoder.spec.image_size, encoder.spec.image_size)
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    mean = torch.tensor(exported.pretrained_cfg["mean"])[:, None, None]
    std = torch.tensor(exported.pretrained_cfg["std"])[:, None, None]
    with torch.no_grad():
        expected = encoder(images.to(encoder.device)).cpu()
        actual = exported((images - mean) / std)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
