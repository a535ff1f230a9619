import ast
from pathlib import Path

import numpy as np
import pytest

from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import INFERENCE_DECODE_SIZE, Preprocessing
from twinview.exporters.bundling import bundle_definitions
from twinview.exporters.usage_code import DECODER_DEFINITIONS

MAX_FILE_BYTES = 100_000  # Larger sample files only make the test slower.


@pytest.fixture(scope="module")
def decoder_source():
    return bundle_definitions(DECODER_DEFINITIONS, "Test bundle.")


@pytest.fixture(scope="module")
def decoder_namespace(decoder_source):
    namespace = {}
    exec(decoder_source, namespace)
    return namespace


@pytest.mark.parametrize("package", ["twinview", "torch", "pydantic"])
def test_bundled_decoder_does_not_import_package(decoder_source, package):
    nodes = ast.walk(ast.parse(decoder_source))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "import numpy as np" in imports
    assert [line for line in imports if package in line] == []


def test_bundled_decoder_matches_twinview_on_real_files(decoder_namespace, image_formats_directory):
    images = load_dataset(image_formats_directory)
    all_paths = [images.get_location(index) for index in range(len(images))]
    paths = [path for path in all_paths if Path(path).stat().st_size < MAX_FILE_BYTES]
    preprocessing = Preprocessing(8, 8, 3, min_decode_size=INFERENCE_DECODE_SIZE)
    dataset = load_decoded_dataset(load_dataset(paths), preprocessing, use_cache=False)
    assert len({Path(path).suffix for path in dataset.images.paths}) >= 5
    for path, expected in zip(dataset.images.paths, dataset[np.arange(len(dataset))], strict=True):
        actual = decoder_namespace["read_tensor"](path, decoder_namespace["Preprocessing"](8, 8, 3))
        np.testing.assert_allclose(255 * actual[0].transpose(1, 2, 0), expected, atol=1e-3, err_msg=path)


def test_bundled_decoder_formats_error_messages(decoder_namespace, tmp_path):
    np.save(tmp_path / "image.npy", np.zeros((32, 32, 5), np.uint16))
    with pytest.raises(ValueError, match="5 channels"):
        decoder_namespace["read_tensor"](tmp_path / "image.npy", decoder_namespace["Preprocessing"](8, 8, 3))
