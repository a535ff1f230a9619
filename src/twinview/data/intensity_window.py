"""Intensity windows, which map the values of data with more than 8 bits linearly to the scale 0 to 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twinview.data.codecs.array_utils import DecodedImage
from twinview.errors import TwinviewError
from twinview.utils.typing import Array

# A window excludes this percentage of the values at each end, so that a few hot pixels do not determine it.
TAIL_PERCENT = 0.1
# Values outside the window are not clipped to it. This bound only keeps them finite in half precision.
MAX_SCALED_MAGNITUDE = 1000.0
# Data that spans at least this fraction of a standard range gets that range as its window, and matches its 8-bit copy.
MIN_STANDARD_RANGE_COVERAGE = 0.25
# The bit counts of the standard unsigned ranges, which are those of common sensors and file formats.
STANDARD_BIT_COUNTS = (8, 10, 12, 14, 16)
INT16_RANGE = (-32768.0, 32767.0)
# An image is in other units if its values are on average more than this many window widths outside the window.
MAX_MEAN_DISTANCE = 1.0
# In that average, a pixel counts for at most this many window widths, so that hot pixels do not dominate it.
MAX_PIXEL_DISTANCE = 20.0
# An image is also in other units if its peak is below this fraction of the window's magnitude. A window's
# `min_peak_magnitude` replaces this threshold, since the training data may contain such dim images.
MIN_RELATIVE_PEAK = 0.01
# Float images on the scale 0 to 1 exceed it after resampling, or in specular highlights.
UNIT_RANGE_UNDERSHOOT = 0.1
UNIT_RANGE_MAX = 2.0
# The default sample size per image, which puts about 4 pixels in each tail of `TAIL_PERCENT`.
MAX_SAMPLED_PIXELS = 4096
# Values that conventionally mark missing data, even in files that do not declare them.
COMMON_FILL_VALUES = (-99999, -32768, -32767, -9999, -3024, -2048, -2000, -999, 32767, 65535)
# Such a value is missing data if it lies below the other values by more than their range divided by this factor, or
# above them by more than their whole range. The upper test is stricter, since 32767 and 65535 are also saturation.
FILL_VALUE_MARGIN_FACTOR = 5
# GIS tools mark missing data with the largest float. Any value of at least this magnitude counts as missing.
MIN_MISSING_MAGNITUDE = 1e30
NO_VALUES_MESSAGE = "the image has no values, only NaN or no-data pixels"


@dataclass(frozen=True)
class IntensityWindow:
    """A linear map from the values of one bit depth to the model's input scale.

    Attributes:
        low: The value that maps to 0, for each channel.
        high: The value that maps to 1, for each channel.
        no_data: Values that mark missing pixels.
        min_peak_magnitude: An image whose largest magnitude is below this is much dimmer than any training image.
    """

    low: Sequence[float]
    high: Sequence[float]
    no_data: Sequence[float] = ()
    min_peak_magnitude: float | None = None

    @property
    def max_magnitude(self) -> float:
        """The largest absolute value of any bound."""
        return max(map(abs, (*self.low, *self.high)))

    def scale_pixels(self, pixels: Array) -> NDArray[np.float32]:
        """Scale pixels so that the window becomes [0, 1].

        Args:
            pixels: Values of shape (..., C), optionally as a masked array.

        Returns:
            Values of the same shape. Missing values become 0, and values outside the window stay outside [0, 1].
        """
        values = _replace_missing_with_nan(pixels, self.no_data)
        low, high = np.array([self.low, self.high], np.float32)
        scaled_values = np.nan_to_num((values - low) / (high - low), nan=0, copy=False)
        return np.asarray(scaled_values.clip(-MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE))

    def validate_image(self, pixels: Array, sampled_values: NDArray[np.float32]) -> None:
        """Reject an image that is evidently not in the units of this window.

        Args:
            pixels: The image, of shape (H, W, C).
            sampled_values: A sample of its pixels, of shape (pixels, C), in the channels of this window.

        Raises:
            TwinviewError: If all sampled values are missing, or the values are far outside or far below the window.
        """
        is_present = ~np.isnan(_replace_missing_with_nan(sampled_values, self.no_data))
        if not is_present.any():
            raise TwinviewError(NO_VALUES_MESSAGE)
        distances = np.abs(self.scale_pixels(sampled_values)[is_present] - 0.5) - 0.5
        if distances.clip(0, MAX_PIXEL_DISTANCE).mean() > MAX_MEAN_DISTANCE:
            relation = "outside"
        elif 0 < compute_peak_magnitude(pixels) < (self.min_peak_magnitude or MIN_RELATIVE_PEAK * self.max_magnitude):
            relation = "below"
        else:
            return
        raise TwinviewError(
            f"the pixel values are far {relation} the model's intensity window, {min(self.low):.4g} to "
            f"{max(self.high):.4g}; convert the image to the units of the training data"
        )


def compute_peak_magnitude(pixels: Array) -> float:
    """Find the largest absolute value of an image, without copying it.

    Args:
        pixels: Values of any shape. The mask of a masked array is ignored.

    Returns:
        The magnitude, which is NaN only if all values are NaN.
    """
    values = np.ma.getdata(pixels)
    return max(abs(float(ufunc.reduce(values, axis=None))) for ufunc in (np.fmin, np.fmax))


def get_bit_depth(pixels: Array) -> str:
    """Classify a dtype. All dtypes of one class are assumed to be on one scale, and share an intensity window.

    Args:
        pixels: Any array, of which only the dtype is used.

    Returns:
        "8-bit" for uint8, "16-bit" for uint16, "float" for floats, and "integer" for all other dtypes.
    """
    if pixels.dtype == np.uint8:
        return "8-bit"
    if pixels.dtype == np.uint16:
        return "16-bit"
    return "float" if pixels.dtype.kind == "f" else "integer"


def select_pixels(decoded: DecodedImage, windows: Mapping[str, IntensityWindow]) -> Array:
    """Select the representation of an image that a model has a window for.

    Args:
        decoded: The image.
        windows: The model's windows by bit depth.

    Returns:
        The modality values (H, W, C) of a DICOM image if the model has a window only for those, because it was
        trained in modality units. Otherwise `decoded.pixels`.
    """
    values = decoded.modality_values
    if values is not None and get_bit_depth(decoded.pixels) not in windows and get_bit_depth(values) in windows:
        return values
    return decoded.pixels


def sample_pixel_values(pixels: Array, max_count: int = MAX_SAMPLED_PIXELS) -> NDArray[np.float32]:
    """Sample an image on a regular grid.

    Args:
        pixels: An image of shape (H, W, C), optionally as a masked array.
        max_count: The approximate upper limit on the number of pixels.

    Returns:
        Values of shape (pixels, C), with NaN for missing values.
    """
    stride = int(np.ceil(np.sqrt(pixels.shape[0] * pixels.shape[1] / max_count)))
    return _replace_missing_with_nan(pixels[::stride, ::stride], ()).reshape(-1, pixels.shape[-1])


def estimate_dataset_window(
    values: NDArray[np.float32], bit_depth: str, should_stretch: bool = True
) -> IntensityWindow:
    """Estimate the window for the images of one bit depth in a dataset.

    Args:
        values: A sample of their pixels, of shape (pixels, C).
        bit_depth: The result of `get_bit_depth` for the images.
        should_stretch: Whether grayscale or RGB data that spans little of its standard range is stretched.

    Returns:
        For grayscale or RGB data, the smallest standard range that holds the values, unless they are stretched.
        Otherwise, the range between the percentiles of each channel.
    """
    no_data = _detect_fill_values(values)
    channels = [_drop_missing_values(channel, no_data) for channel in values.T]
    low, high = np.array([_compute_robust_range(channel) for channel in channels]).T
    if len(channels) in (1, 3):
        max_value = max(float(channel.max(initial=0)) for channel in channels)
        if standard_range := _find_standard_range(low.min(), max_value, bit_depth):
            start, end = standard_range
            if not should_stretch or high.max() - low.min() >= MIN_STANDARD_RANGE_COVERAGE * (end - start):
                return IntensityWindow([start] * len(channels), [end] * len(channels), no_data)
    return IntensityWindow(low.tolist(), high.tolist(), no_data)


def estimate_image_window(values: NDArray[np.float32], bit_depth: str) -> IntensityWindow:
    """Estimate the window of one image from that image alone, for a model that has no window for its bit depth.

    Args:
        values: A sample of the image's pixels, of shape (pixels, C).
        bit_depth: The result of `get_bit_depth` for the image.

    Returns:
        The smallest standard range that holds the values, so that an image matches its 8-bit copy. If that range
        would leave the image without contrast, the range between its percentiles.

    Raises:
        TwinviewError: If every value is missing.
    """
    no_data = _detect_fill_values(values)
    present_values = _drop_missing_values(values, no_data)
    if not len(present_values):
        raise TwinviewError(NO_VALUES_MESSAGE)
    value_range = _compute_robust_range(present_values)
    low, high = value_range
    max_value = present_values.max()
    if bit_depth == "float" and low >= -UNIT_RANGE_UNDERSHOOT and max_value <= UNIT_RANGE_MAX:
        if max_value == 0 or max_value >= MIN_RELATIVE_PEAK:
            value_range = (0.0, 1.0)
    elif standard_range := _find_standard_range(low, float(max_value), "integer"):
        start, end = standard_range
        # Signed data, such as Hounsfield units, rarely spans the range of its dtype.
        if start == 0 or high - low >= MIN_STANDARD_RANGE_COVERAGE * (end - start):
            value_range = standard_range
    low, high = value_range
    num_channels = values.shape[1]
    return IntensityWindow([low] * num_channels, [high] * num_channels, no_data)


def _find_standard_range(min_value: float, max_value: float, bit_depth: str) -> tuple[float, float] | None:
    """Return the first standard range for `bit_depth` that holds both values, or None."""
    unsigned_ranges = [(0.0, 2.0**bit_count - 1) for bit_count in STANDARD_BIT_COUNTS]
    ranges = [(0.0, 1.0), *unsigned_ranges] if bit_depth == "float" else [*unsigned_ranges, INT16_RANGE]
    return next(((start, end) for start, end in ranges if start <= min_value and max_value <= end), None)


def _compute_robust_range(values: NDArray[np.float32]) -> tuple[float, float]:
    """Return a range of nonzero width that holds all but the tails of `values`."""
    if not len(values):
        return 0.0, 1.0
    # A sparse signal, such as stained spots, may lie entirely in the tail. The full range is used in that case.
    for tail_percent in (TAIL_PERCENT, 0):
        low, high = np.percentile(values, (tail_percent, 100 - tail_percent))
        if high - low > (values.max() - values.min()) / MAX_SCALED_MAGNITUDE:
            return float(low), float(high)
    return float(low), float(low + max(1, abs(low)))


def _detect_fill_values(values: NDArray[np.float32]) -> list[float]:
    """Return the common fill values that occur in `values` and lie far from all other values."""
    is_candidate = np.isin(values, COMMON_FILL_VALUES)
    other_values = values[np.isfinite(values) & ~is_candidate]
    if not is_candidate.any() or not len(other_values) or other_values.min() == other_values.max():
        return []
    margin = (other_values.max() - other_values.min()) / FILL_VALUE_MARGIN_FACTOR
    lower_bound = other_values.min() - margin
    upper_bound = other_values.max() + FILL_VALUE_MARGIN_FACTOR * margin
    return [float(value) for value in np.unique(values[is_candidate]) if not lower_bound <= value <= upper_bound]


def _drop_missing_values(values: NDArray[np.float32], no_data: Sequence[float]) -> NDArray[np.float32]:
    """Return the finite `values` that are not in `no_data`, as a flat array."""
    return values[np.isfinite(values) & ~np.isin(values, no_data)]


def _replace_missing_with_nan(pixels: Array, no_data: Sequence[float]) -> NDArray[np.float32]:
    """Return a float32 copy of `pixels`, with NaN for masked, non-finite, huge and `no_data` values."""
    with np.errstate(over="ignore"):
        values: NDArray[np.float32] = np.ma.filled(pixels.astype(np.float32), np.nan)
    values[~(np.abs(values) < MIN_MISSING_MAGNITUDE) | np.isin(values, no_data)] = np.nan
    return values
