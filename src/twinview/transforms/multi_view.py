"""Applies sampled augmentation parameters to a batch of images."""

from collections.abc import Callable

import torch
from torch import Tensor

from twinview.ops.linalg import iterate_row_blocks
from twinview.transforms import color, spatial
from twinview.transforms.parameters import ViewParameters


def generate_views(pixels: Tensor, parameters: ViewParameters, size: int, interpolation: str = "bilinear") -> Tensor:
    """Generate V augmented views of each of N images, on the device of `pixels`.

    Args:
        pixels: Images of shape (N, H, W, C). uint8 images are scaled to [0, 1] and clipped after each transform, as
            in torchvision. Float images are on the scale of an intensity window, and are never clipped, since values
            outside the window are signal.
        parameters: The result of `sample_view_parameters`, on the same device.
        size: The edge length of the views.
        interpolation: The filter of the first crop: "bilinear" or "bicubic".

    Returns:
        float32 views of shape (V, N, C, size, size), in channels-last memory format.
    """
    image_count, _, _, num_channels = pixels.shape
    view_count = len(parameters["box"])
    views = torch.empty(view_count, image_count, size, size, num_channels, device=pixels.device).permute(0, 1, 4, 2, 3)
    for chunk in iterate_row_blocks(image_count, view_count * num_channels * size * size, pixels.device, min_rows=1):
        chunk_parameters = {name: values[:, chunk].flatten(0, 1) for name, values in parameters.items()}
        chunk_views = _augment_images(pixels[chunk], chunk_parameters, size, interpolation)
        chunk_views = chunk_views.unflatten(0, (view_count, -1))
        # A single copy would iterate over the channels in its innermost loop, which is several times slower.
        for channel in range(num_channels):
            views[:, chunk, channel] = chunk_views[:, :, channel]
    return views


def _augment_images(pixels: Tensor, parameters: dict[str, Tensor], size: int, interpolation: str) -> Tensor:
    """Return views (V * N, C, size, size) of `pixels` (N, H, W, C), for `parameters` of shape (V * N, ...)."""
    should_clip = pixels.dtype == torch.uint8
    image_indices = torch.arange(len(parameters["box"]), device=pixels.device) % len(pixels)
    views = spatial.crop_and_resize(
        pixels.float(), image_indices, parameters["box"], parameters["flip"], size, interpolation
    )
    if should_clip:
        views.mul_(1 / 255).clamp_(0, 1)
    transforms = _select_transforms(parameters, should_clip)
    if "reverse_order" in parameters:
        transforms.reverse()
    for transform in transforms:
        views = transform(views)
    return views


def _select_transforms(parameters: dict[str, Tensor], should_clip: bool) -> list[Callable[[Tensor], Tensor]]:
    """Return the transforms after the first crop that `parameters` has entries for, in their default order."""

    def clip_views(views: Tensor) -> Tensor:
        return views.clamp_(0, 1) if should_clip else views

    transforms: dict[str, Callable[[Tensor], Tensor]] = {
        "second_box": lambda views: _crop_views(views, parameters["second_box"]),
        "quarter_turns": lambda views: spatial.rotate_quarter_turns(views, parameters["quarter_turns"]),
        "rotation_degrees": lambda views: spatial.rotate_views(views, parameters["rotation_degrees"]),
        "color_factors": lambda views: color.jitter_colors(
            views, parameters["color_factors"], parameters["hue_shift"], parameters["color_order"], should_clip
        ),
        "channel_factors": lambda views: color.jitter_channels(views, parameters["channel_factors"], should_clip),
        "grayscale": lambda views: color.convert_to_grayscale(views, parameters["grayscale"]),
        "blur_sigma": lambda views: spatial.apply_gaussian_blur(views, parameters["blur_sigma"]),
        "sobel": lambda views: clip_views(spatial.apply_sobel_filter(views, parameters["sobel"])),
        "noise_std": lambda views: clip_views(
            spatial.add_gaussian_noise(views, parameters["noise_std"], parameters["noise_offset"])
        ),
        "cutout_size": lambda views: spatial.apply_cutout(
            views, parameters["cutout_corner"], parameters["cutout_size"]
        ),
    }
    return [transform for name, transform in transforms.items() if name in parameters]


def _crop_views(views: Tensor, boxes: Tensor) -> Tensor:
    """Crop each of `views` (B, C, S, S) to its box, and resize it back to S x S."""
    view_indices = torch.arange(len(views), device=views.device)
    no_flip = torch.zeros_like(boxes[:, 0])
    return spatial.crop_and_resize(views.permute(0, 2, 3, 1), view_indices, boxes, no_flip, views.shape[-1], "bilinear")
