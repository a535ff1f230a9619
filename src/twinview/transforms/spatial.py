"""Transforms that move or mix pixels. Views have shape (B, C, S, S), and each view has separate parameters."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

# The support of each resampling filter on either side of its center, in pixels.
FILTER_RADII = {"bilinear": 1, "bicubic": 2}
# A box edge within this many pixels of a pixel boundary is on that boundary. This absorbs float32 rounding.
BOX_EDGE_TOLERANCE = 0.001
# SimCLR's blur kernel is a tenth of the view size (Appendix A).
VIEW_TO_BLUR_KERNEL_RATIO = 10
# At the largest sigma, 2, the pixels beyond this radius have about a millionth of the weight.
MAX_BLUR_RADIUS = 9
# A view that is not blurred has a sigma of 0. This lower bound gives it the identity kernel without a division by zero.
MIN_BLUR_SIGMA = 1e-3
# Smaller blur weights are set to zero, since denormal floats would slow a CPU many times over.
MIN_BLUR_WEIGHT = 1e-9
# The Sobel kernel's response to a step from 0 to 1.
SOBEL_STEP_RESPONSE = 4
CUTOUT_FILL_VALUE = 0.5
# The noise table is this much longer than one view, so that two views rarely read it at the same offset.
NOISE_OFFSET_COUNT = 1 << 20


def crop_and_resize(
    images: Tensor, image_indices: Tensor, boxes: Tensor, flip_mask: Tensor, size: int, interpolation: str
) -> Tensor:
    """Crop, resize with antialiasing and flip, as torchvision's `resized_crop` and `hflip` do for one image.

    Args:
        images: Float pixels of shape (N, H, W, C).
        image_indices: The source image of each crop, of shape (B,).
        boxes: The top, left, height and width of each crop as fractions of its image, of shape (B, 4).
        flip_mask: Floats of shape (B,): 1 flips a crop horizontally, and 0 does not.
        size: The edge length of the output.
        interpolation: "bilinear" or "bicubic".

    Returns:
        Crops of shape (B, C, size, size).
    """
    _, height, width, num_channels = images.shape
    tops, lefts, box_heights, box_widths = boxes.unbind(1)
    no_flip = torch.zeros_like(flip_mask)
    row_taps = _compute_filter_taps(tops * height, box_heights * height, no_flip, height, size, interpolation)
    column_taps = _compute_filter_taps(lefts * width, box_widths * width, flip_mask, width, size, interpolation)
    strips = _sum_weighted_rows(images.flatten(2), image_indices, *row_taps).view(-1, size, width, num_channels)
    crop_indices = torch.arange(len(image_indices), device=image_indices.device)
    crops = _sum_weighted_rows(strips.permute(0, 2, 3, 1).flatten(2), crop_indices, *column_taps)  # (B * W, C * H)
    return crops.view(-1, size, num_channels, size).permute(0, 2, 3, 1).contiguous()


def is_resized_height_first(height: int, width: int, size: int) -> bool:
    """Determine the order of Pillow's two resize passes. It rounds after each, so the order changes the result.

    Args:
        height: The height of the image.
        width: The width of the image.
        size: The edge length of the output.

    Returns:
        Whether Pillow resizes the height before the width.
    """
    return height - size > max(0, 2 * (width - size))


def resize_like_pillow(
    padded_images: Tensor, sizes: Tensor, boxes: Tensor, size: int, interpolation: str, is_height_first: bool
) -> Tensor:
    """Resize 8-bit images of different sizes as `PIL.Image.resize` does, up to rounding ties.

    Args:
        padded_images: uint8 pixels (B, H, W, C), with each image in the top left corner. The padding is not read.
        sizes: The height and width (B, 2) of each image.
        boxes: The region (B, 4) to resize, as left, top, right and bottom in pixels.
        size: The edge length of the output.
        interpolation: "bilinear" or "bicubic".
        is_height_first: The result of `is_resized_height_first`, which must be the same for all images.

    Returns:
        uint8 pixels of shape (B, size, size, C).
    """
    image_count = len(padded_images)
    image_indices = torch.arange(image_count, device=padded_images.device)
    no_flip = torch.zeros_like(boxes[:, 0])
    images = padded_images.transpose(1, 2) if is_height_first else padded_images
    axes = (1, 0) if is_height_first else (0, 1)  # Axis 0 is the width, as in `boxes`.
    for axis in axes:
        images = images.transpose(1, 2)
        starts = boxes[:, axis]
        extents = boxes[:, axis + 2] - starts
        taps = _compute_filter_taps(starts, extents, no_flip, images.shape[1], size, interpolation, sizes[:, 1 - axis])
        matrices = images.to(torch.float32, memory_format=torch.contiguous_format).flatten(2)
        images = _sum_weighted_rows(matrices, image_indices, *taps).view(image_count, size, *images.shape[2:])
        images.add_(0.5).floor_().clamp_(0, 255)
    if is_height_first:
        images = images.transpose(1, 2)
    return images.to(torch.uint8, memory_format=torch.contiguous_format)


def _compute_filter_taps(
    starts: Tensor,
    extents: Tensor,
    flip_mask: Tensor,
    input_length: int,
    output_length: int,
    interpolation: str,
    image_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute which input pixels each output pixel reads along one axis, and with which weights.

    Args:
        starts: The start (B,) of each box, in input pixels.
        extents: The length (B,) of each box, in input pixels.
        flip_mask: 1 where the output is reversed, of shape (B,).
        input_length: The length of the input axis.
        output_length: The length of the output axis.
        interpolation: "bilinear" or "bicubic".
        image_lengths: The unpadded length (B,) of each image. If set, the filter reads beyond the box up to the edge
            of the image, as in Pillow. Otherwise it reads only inside the box, as a crop followed by a resize does.

    Returns:
        The indices and the normalized weights, each of shape (B, output_length, taps).
    """
    radius = FILTER_RADII[interpolation]
    starts = starts[:, None, None]
    extents = extents[:, None, None]
    flip_mask = flip_mask[:, None, None]
    output_positions = (torch.arange(output_length, device=starts.device)[:, None] + 0.5) / output_length
    centers = starts + extents * (output_positions + flip_mask * (1 - 2 * output_positions)) - 0.5
    filter_scales = (extents / output_length).clamp(min=1)  # Widening the filter when downscaling is the antialiasing.
    tap_count = math.ceil(2 * radius * max(1, input_length / output_length))
    indices = (centers - radius * filter_scales).floor() + torch.arange(1, tap_count + 1, device=starts.device)
    distances = (indices - centers).abs_().div_(filter_scales)
    weights = _evaluate_cubic_kernel(distances) if interpolation == "bicubic" else (1 - distances).clamp_(min=0)

    if image_lengths is not None:
        starts = torch.zeros_like(starts)
        extents = image_lengths[:, None, None]
    first_indices = (starts + BOX_EDGE_TOLERANCE).floor()
    last_indices = (starts + extents - (1 + BOX_EDGE_TOLERANCE)).ceil().clamp(0, input_length - 1)
    clamped_indices = indices.clamp(min=first_indices).clamp_(max=last_indices)
    weights *= (1 - (clamped_indices - indices).abs_()).clamp_(min=0)  # A tap that was clamped gets no weight.
    return clamped_indices.long(), weights / weights.sum(-1, keepdim=True)


def _evaluate_cubic_kernel(distances: Tensor) -> Tensor:
    """Evaluate Keys' cubic convolution kernel with a = -0.5, which Pillow uses."""
    inner_weights = (1.5 * distances - 2.5) * distances * distances + 1
    outer_weights = -0.5 * (distances - 1) * (2 - distances).clamp(min=0) ** 2
    return torch.where(distances < 1, inner_weights, outer_weights)


def _sum_weighted_rows(matrices: Tensor, matrix_indices: Tensor, row_indices: Tensor, weights: Tensor) -> Tensor:
    """Apply a one-dimensional filter with separate taps for each view, in one `embedding_bag` call.

    Args:
        matrices: The inputs, of shape (N, rows, columns).
        matrix_indices: The matrix that each view reads, of shape (B,).
        row_indices: The input rows of each output row, of shape (B, S, taps).
        weights: The weights of those rows, of shape (B, S, taps).

    Returns:
        The output rows, of shape (B * S, columns).
    """
    flat_indices = row_indices + matrix_indices[:, None, None] * matrices.shape[1]
    return F.embedding_bag(
        flat_indices.flatten(0, 1), matrices.flatten(0, 1), per_sample_weights=weights.flatten(0, 1), mode="sum"
    )


def rotate_quarter_turns(views: Tensor, quarter_turns: Tensor) -> Tensor:
    """Rotate counterclockwise by multiples of 90 degrees, without interpolation.

    Args:
        views: Views of shape (B, C, S, S).
        quarter_turns: The multiple for each view, from 0 to 3, of shape (B,).

    Returns:
        Views of shape (B, C, S, S).
    """
    quarter_turns = quarter_turns[:, None, None, None]
    views = torch.where(quarter_turns % 2 == 1, views.rot90(1, (2, 3)), views)
    return torch.where(quarter_turns >= 2, views.flip(2, 3), views).contiguous()


def rotate_views(views: Tensor, degrees: Tensor) -> Tensor:
    """Rotate counterclockwise about the center, with bilinear interpolation.

    Args:
        views: Views of shape (B, C, S, S).
        degrees: The angle for each view, of shape (B,).

    Returns:
        Views of shape (B, C, S, S), with 0 in the corners that the source does not cover.
    """
    radians = degrees.deg2rad()
    cosines = radians.cos()
    sines = radians.sin()
    zeros = torch.zeros_like(radians)
    matrices = torch.stack([cosines, -sines, zeros, sines, cosines, zeros], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(views.shape), align_corners=False)
    return F.grid_sample(views, grid, align_corners=False)


def apply_gaussian_blur(views: Tensor, sigmas: Tensor) -> Tensor:
    """Blur with SimCLR's kernel size, a tenth of the view, and reflect padding.

    Args:
        views: Views of shape (B, C, S, S).
        sigmas: Standard deviations in pixels, of shape (B,). A sigma of 0 leaves a view unchanged.

    Returns:
        Views of shape (B, C, S, S).
    """
    view_count, num_channels, size, _ = views.shape
    radius = min(max(1, size // VIEW_TO_BLUR_KERNEL_RATIO // 2), MAX_BLUR_RADIUS)
    offsets = torch.arange(-radius, radius + 1, device=views.device)
    kernels = (-0.5 * (offsets / sigmas.clamp(min=MIN_BLUR_SIGMA)[:, None]) ** 2).softmax(dim=1)  # (B, taps)
    kernels = F.threshold(kernels, MIN_BLUR_WEIGHT, 0.0)
    padded_indices = torch.arange(size, device=views.device)[:, None] + offsets  # (S, taps)
    reflected_indices = (size - 1) - (padded_indices.abs() - (size - 1)).abs()
    row_indices = reflected_indices.expand(view_count, -1, -1)
    weights = kernels[:, None].expand(-1, size, -1)
    view_indices = torch.arange(view_count, device=views.device)
    for _ in range(2):  # The kernel is separable. Each pass blurs vertically and transposes the views.
        blurred = _sum_weighted_rows(views.transpose(1, 2).flatten(2), view_indices, row_indices, weights)
        views = blurred.view(view_count, size, num_channels, size).permute(0, 2, 3, 1)
    return views


def apply_sobel_filter(views: Tensor, mask: Tensor) -> Tensor:
    """Replace each channel by its gradient magnitude, scaled so that a step from 0 to 1 gives 1.

    Args:
        views: Views of shape (B, C, S, S).
        mask: Floats of shape (B,): 1 filters a view, and 0 leaves it unchanged.

    Returns:
        Views of shape (B, C, S, S).
    """
    padded = F.pad(views, (1, 1, 1, 1), mode="reflect")
    gradient_x = padded[..., 2:] - padded[..., :-2]
    gradient_y = padded[..., 2:, :] - padded[..., :-2, :]
    gradient_x = gradient_x[..., :-2, :] + 2 * gradient_x[..., 1:-1, :] + gradient_x[..., 2:, :]
    gradient_y = gradient_y[..., :-2] + 2 * gradient_y[..., 1:-1] + gradient_y[..., 2:]
    return torch.lerp(views, torch.hypot(gradient_x, gradient_y) / SOBEL_STEP_RESPONSE, mask[:, None, None, None])


def apply_cutout(views: Tensor, corners: Tensor, cutout_sizes: Tensor) -> Tensor:
    """Fill a square of each view with mid-gray.

    Args:
        views: Views of shape (B, C, S, S).
        corners: The top and left of each square as fractions of the view, of shape (B, 2).
        cutout_sizes: The edge length of each square as a fraction of the view, of shape (B,). 0 fills nothing.

    Returns:
        Views of shape (B, C, S, S).
    """
    size = views.shape[-1]
    distances = (torch.arange(size, device=views.device) + 0.5) / size - corners[..., None]  # (B, 2, S)
    is_row_covered, is_column_covered = ((distances >= 0) & (distances < cutout_sizes[:, None, None])).unbind(1)
    return views.masked_fill(is_row_covered[:, None, :, None] & is_column_covered[:, None, None, :], CUTOUT_FILL_VALUE)


def add_gaussian_noise(views: Tensor, stds: Tensor, offsets: Tensor) -> Tensor:
    """Add noise from a fixed table, so that the result depends on the parameters alone, on any device.

    Args:
        views: Views of shape (B, C, S, S).
        stds: The standard deviation for each view, of shape (B,).
        offsets: Where each view starts to read the table, in [0, 1), of shape (B,).

    Returns:
        Views of shape (B, C, S, S).
    """
    value_count = views[0].numel()
    noise_table = _create_noise_table(value_count, views.device)
    noise = noise_table.unfold(0, value_count, 1)[(offsets * NOISE_OFFSET_COUNT).long()]
    return views + stds[:, None, None, None] * noise.view(views.shape)


@cache
def _create_noise_table(value_count: int, device: torch.device) -> Tensor:
    return torch.randn(value_count + NOISE_OFFSET_COUNT, generator=torch.Generator().manual_seed(0)).to(device)
