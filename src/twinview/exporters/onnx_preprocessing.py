"""`Preprocessing` as an ONNX graph, which is placed before an exported network.

The input's height and width are dynamic, so the geometry of `compute_crop_box` is restated here in ONNX operators.
"""

from typing import Any

import numpy as np
import onnx
from onnxscript import GraphBuilder, OpBuilder, ir
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

from twinview.data.intensity_window import MAX_SCALED_MAGNITUDE, MIN_MISSING_MAGNITUDE, IntensityWindow, get_bit_depth
from twinview.data.preprocessing import LUMA_WEIGHTS, Preprocessing, compute_resize_size

NAME_PREFIX = "preprocessing/"  # Keeps the graph's internal names distinct from the network's.
# The first operator set in which `Resize` antialiases. The nodes are valid in the network's later operator set too.
MIN_OPSET_VERSION = 18
RESIZE_MODES = {"bicubic": "cubic", "bilinear": "linear"}
PILLOW_CUBIC_COEFFICIENT = -0.5  # ONNX defaults to OpenCV's -0.75.
MAX_8_BIT_VALUE = 255.0


def build_preprocessing_graph(
    preprocessing: Preprocessing, dtype: np.dtype[Any], input_name: str, output_name: str
) -> onnx.GraphProto:
    """Build the graph that converts, scales, resizes and crops decoded images.

    Args:
        preprocessing: The preprocessing to reproduce.
        dtype: The type of the input, which selects the intensity window. Without a window, values are 0 to 255.
        input_name: The name of the input, of shape (N, H, W, C). For a grayscale or RGB model, C may be 1 or 3.
        output_name: The name of the float32 output, of shape (N, C, preprocessing.height, preprocessing.width).

    Returns:
        The graph.
    """
    num_channels = preprocessing.num_channels
    output_shape = [num_channels, preprocessing.height, preprocessing.width]
    window = preprocessing.windows.get(get_bit_depth(np.empty(0, dtype)))
    graph = ir.Graph([], [], nodes=[], name="preprocessing", opset_imports={"": MIN_OPSET_VERSION})
    builder = GraphBuilder(graph)
    op = builder.op

    input_channels = "C" if num_channels in (1, 3) else num_channels
    images = builder.input(input_name, ir.DataType.from_numpy(dtype), ["N", "H", "W", input_channels])
    images = op.Cast(images, to=ir.DataType.FLOAT)
    if num_channels == 1:
        images = _convert_to_grayscale(op, images, should_round=dtype.kind != "f")
    if window:
        images = _apply_window(op, images, window)
    images = op.Transpose(images, perm=[0, 3, 1, 2])  # (N, C, H, W)
    images = _resize_and_crop(op, images, preprocessing, is_8_bit=window is None)
    if window is None:
        images = op.Div(images, MAX_8_BIT_VALUE)
    images = op.Expand(images, [1, *output_shape])  # Repeats a grayscale image's channel for an RGB model.
    images.shape = ir.Shape(["N", *output_shape])
    builder.add_output(images, output_name)

    _prefix_internal_names(graph)
    ClearMetadataAndDocStringPass()(ir.Model(graph, ir_version=onnx.IR_VERSION))
    return ir.serde.serialize_graph(graph)


def _convert_to_grayscale(op: OpBuilder, images: Any, should_round: bool) -> Any:
    """Convert (N, H, W, 1 or 3) to (N, H, W, 1).

    The weights are a slice of [1, red, green, blue]: [1] for one channel, and the luma weights for more. Those cannot
    be broadcast to any count but three, so the runtime rejects other inputs.
    """
    has_color = op.Min(op.Sub(op.Shape(images, start=3), 1), 1)
    weights_end = op.Add(op.Mul(has_color, len(LUMA_WEIGHTS)), 1)
    weights = op.Slice(_create_floats(op, [1, *LUMA_WEIGHTS]), has_color, weights_end)
    grayscale = op.ReduceSum(op.Mul(images, weights), [3])
    return op.Round(grayscale) if should_round else grayscale


def _apply_window(op: OpBuilder, images: Any, window: IntensityWindow) -> Any:
    """Scale (N, H, W, C) so that the window is [0, 1], and set missing values to 0."""
    is_present = op.Less(op.Abs(images), MIN_MISSING_MAGNITUDE)  # False for NaN too.
    for value in window.no_data:
        is_present = op.And(is_present, op.Not(op.Equal(images, float(value))))
    shifted = op.Sub(images, _create_floats(op, window.low))
    scaled = op.Div(shifted, _create_floats(op, np.subtract(window.high, window.low)))
    return op.Where(is_present, op.Clip(scaled, -MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE), 0.0)


def _resize_and_crop(op: OpBuilder, images: Any, preprocessing: Preprocessing, is_8_bit: bool) -> Any:
    """Convert (N, C, H, W) to the height and width of `preprocessing`."""
    if preprocessing.center_crop is None:
        output_size = op.Constant(value_ints=[preprocessing.height, preprocessing.width])
        return _resize(op, images, output_size, preprocessing, is_8_bit)
    size = preprocessing.width  # A center crop is square.
    input_size = op.Shape(images, start=2)
    # These sizes are integers, so the division truncates as torchvision's `Resize` does.
    divisor = input_size if preprocessing.uses_squash_crop else op.ReduceMin(input_size)
    target_size = op.Div(op.Mul(input_size, compute_resize_size(size, preprocessing.center_crop)), divisor)
    resized = _resize(op, images, target_size, preprocessing, is_8_bit)
    margins = op.Cast(op.Sub(target_size, size), to=ir.DataType.FLOAT)
    start = op.Cast(op.Round(op.Div(margins, 2.0)), to=ir.DataType.INT64)
    return op.Slice(resized, start, op.Add(start, size), [2, 3])


def _resize(op: OpBuilder, images: Any, target_size: Any, preprocessing: Preprocessing, is_8_bit: bool) -> Any:
    """Resize (N, C, H, W) to `target_size` (2,) as Pillow does: one axis at a time, rounding 8-bit values after each.

    A transformer is sensitive to a difference of one 8-bit level, especially in a small image that was enlarged.
    """
    is_first_axis = _select_first_resize_axis(op, images, preprocessing)
    intermediate_size = op.Where(is_first_axis, target_size, op.Shape(images, start=2))
    batch_shape = op.Shape(images, end=2)
    for output_size in (intermediate_size, target_size):
        images = op.Resize(
            images,
            None,
            None,
            op.Concat(batch_shape, output_size, axis=0),
            mode=RESIZE_MODES[preprocessing.interpolation],
            antialias=1,
            cubic_coeff_a=PILLOW_CUBIC_COEFFICIENT,
            exclude_outside=1,
        )
        if is_8_bit:  # Pillow rounds a tie up, whereas `Round` rounds it to even.
            images = op.Floor(op.Add(op.Clip(images, 0.0, MAX_8_BIT_VALUE), 0.5))
    return images


def _select_first_resize_axis(op: OpBuilder, images: Any, preprocessing: Preprocessing) -> Any:
    """Return a mask over (height, width) of the axis that Pillow resizes first.

    That is the height if it loses rows, and more than twice as many as the width loses columns.
    """
    lost_rows = op.Sub(op.Shape(images, start=2, end=3), preprocessing.height)
    lost_columns = op.Sub(op.Shape(images, start=3), preprocessing.width)
    is_height_first = op.Greater(lost_rows, op.Max(op.Mul(lost_columns, 2), 0))
    return op.Concat(is_height_first, op.Not(is_height_first), axis=0)


def _create_floats(op: OpBuilder, values: Any) -> Any:
    return op.Constant(value_floats=[float(value) for value in values])


def _prefix_internal_names(graph: ir.Graph) -> None:
    for node in graph:
        node.name = f"{NAME_PREFIX}{node.name}"
    node_outputs = [value for node in graph for value in node.outputs if not value.is_graph_output()]
    for value in (*graph.initializers.values(), *node_outputs):
        value.name = f"{NAME_PREFIX}{value.name}"
