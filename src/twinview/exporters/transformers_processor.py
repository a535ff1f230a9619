"""The class behind `transformers.AutoImageProcessor`. `bundling` copies it, and all that it uses, into an export."""

import os
from typing import Any

import numpy as np
from transformers import BaseImageProcessor, BatchFeature

from twinview.data.codecs.registry import convert_in_memory_image
from twinview.data.intensity_window import IntensityWindow
from twinview.data.preprocessing import Preprocessing
from twinview.exporters.decoder import preprocess_image
from twinview.exporters.pillow_reader import read_image


class TwinviewImageProcessor(BaseImageProcessor):
    """Applies the EXIF orientation, composites transparency, resizes and scales images, as twinview does.

    Args:
        preprocessing: The fields of the model's `Preprocessing`.
        **kwargs: The other entries of preprocessor_config.json.
    """

    def __init__(self, preprocessing: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.preprocessing = preprocessing

    def preprocess(self, images: Any, return_tensors: str | None = "pt") -> BatchFeature:
        """Convert images to the model's input.

        Args:
            images: The path of an 8-bit image file, a PIL image, an array of shape (H, W, C), or a list of them.
            return_tensors: "pt" for a tensor, or "np" for an array.

        Returns:
            `pixel_values` of shape (B, C, H, W), in [0, 1].
        """
        windows = {name: IntensityWindow(**fields) for name, fields in self.preprocessing["windows"].items()}
        fields: dict[str, Any] = {**self.preprocessing, "windows": windows}
        preprocessing = Preprocessing(**fields)
        batch = []
        for image in images if isinstance(images, list | tuple) else [images]:
            pixels = read_image(os.fspath(image)) if isinstance(image, str | os.PathLike) else image
            batch.append(preprocess_image(convert_in_memory_image(pixels), preprocessing).transpose(2, 0, 1))
        return BatchFeature({"pixel_values": np.ascontiguousarray(batch)}, tensor_type=return_tensors)
