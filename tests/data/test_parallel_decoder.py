import subprocess
import sys

import numpy as np
from helpers.synthetic_data import write_smooth_images

from twinview.data.factory import load_dataset
from twinview.data.parallel_decoder import ParallelDecoder
from twinview.data.preprocessing import Preprocessing


def decode_all_images(decoder, **options):
    """Return the indices that `decoder` yields, in their order."""
    chunks = decoder.decode_chunks(np.arange(len(decoder.images)), **options)
    return np.concatenate([indices for indices, _ in chunks]).tolist()


def test_decode_chunks_only_hashes_known_images(tmp_path):
    images = load_dataset(write_smooth_images(tmp_path, 5))
    first_decoder = ParallelDecoder(images, Preprocessing(8, 8, 3), worker_count=2)
    decode_all_images(first_decoder)
    hashes = first_decoder.metadata["key"]
    decoder = ParallelDecoder(images, Preprocessing(8, 8, 3), worker_count=2)
    assert decode_all_images(decoder, known_hashes=hashes[[3, 1]]) == [0, 2, 4]
    np.testing.assert_array_equal(decoder.metadata["key"], hashes)


def test_parallel_decoder_imports_no_torch():
    script = "import sys, twinview.data.parallel_decoder; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
