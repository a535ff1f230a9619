"""The batched resize of streamed inference against Pillow."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from twinview.transforms.spatial import is_resized_height_first, resize_like_pillow

OUTPUT_SIZE = 23
EDGE_LENGTHS = st.integers(1, 90)


@given(
    shapes=st.lists(st.tuples(EDGE_LENGTHS, EDGE_LENGTHS), min_size=1, max_size=3),
    margin=st.sampled_from([0, 0.07, 0.3]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
)
def test_resize_like_pillow_matches_pillow(shapes, margin, interpolation):
    is_height_first = is_resized_height_first(*shapes[0], OUTPUT_SIZE)
    shapes = [shape for shape in shapes if is_resized_height_first(*shape, OUTPUT_SIZE) == is_height_first]
    padded_images = np.random.default_rng(0).integers(256, size=(len(shapes), *np.max(shapes, 0), 3), dtype=np.uint8)
    boxes = [(margin * width, margin * height, (1 - margin) * width, height) for height, width in shapes]
    resampling = Image.Resampling[interpolation.upper()]
    expected = [
        np.asarray(Image.fromarray(image[:height, :width]).resize((OUTPUT_SIZE, OUTPUT_SIZE), resampling, box))
        for image, (height, width), box in zip(padded_images, shapes, boxes, strict=True)
    ]
    actual = resize_like_pillow(
        torch.from_numpy(padded_images),
        torch.tensor(shapes, dtype=torch.float32),
        torch.tensor(boxes, dtype=torch.float32),
        OUTPUT_SIZE,
        interpolation,
        is_height_first,
    )
    errors = np.abs(actual.int().numpy() - expected)
    assert errors.max() <= 2
    assert errors.mean() < 0.15  # Rounding ties are common where the filter weights are simple fractions.
