import numpy as np
from helpers.synthetic_data import create_smooth_image

import twinview
from twinview.curation.image_signatures import create_signature_table, decode_signature_thumbnails, match_signatures
from twinview.data.factory import load_dataset


def test_signatures_separate_frames_that_differ_only_in_sensor_noise(pretrained_run_directory):
    rng = np.random.default_rng(0)
    scene = create_smooth_image(0, 64, 64)
    frames = [(scene + rng.normal(0, 4, scene.shape)).clip(0, 255).astype(np.uint8) for _ in range(20)]
    config = twinview.load(pretrained_run_directory).spec
    table = create_signature_table(load_dataset(frames[:10]), config)
    _, distances = match_signatures(table, decode_signature_thumbnails(load_dataset(frames), config))
    assert (distances <= 1).tolist() == [True] * 10 + [False] * 10
