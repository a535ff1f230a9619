import numpy as np
import pytest
from PIL import Image

from twinview.reporting.heatmap_refinement import refine_heatmap
from twinview.reporting.heatmaps import render_heatmap


@pytest.mark.parametrize(("dtype", "channel_count"), [(np.uint8, 3), (np.uint16, 1), (np.float16, 5)])
def test_refine_heatmap_moves_peak_to_crack_within_patch(dtype, channel_count):
    anomaly_map = np.ones((5, 4), np.float32)
    anomaly_map[2, 1] = 10
    heatmap = render_heatmap(anomaly_map, scale=5, size=(112, 140))
    pixels = np.full((70, 56, channel_count), 200, dtype)
    pixels[30:32] = 20
    levels = np.asarray(heatmap)
    refined_levels = np.asarray(refine_heatmap(heatmap, pixels, anomaly_map.shape))
    assert refined_levels.argmax() // 112 < levels.argmax() // 112
    assert (refined_levels <= levels).all()
    assert (refined_levels >= 0.9 * levels - 0.5).all()


def test_refine_heatmap_keeps_levels_for_uniform_image():
    heatmap = Image.linear_gradient("L")
    refined_heatmap = refine_heatmap(heatmap, np.full((28, 28, 3), 90, np.uint8), (2, 2))
    np.testing.assert_array_equal(refined_heatmap, heatmap)
