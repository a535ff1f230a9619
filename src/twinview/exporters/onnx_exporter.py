"""Export to ONNX. By default the graph includes the preprocessing, so that no program has to reimplement it.

The ONNX packages are an optional extra, so they are imported inside the functions.
"""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinview.data.intensity_window import get_bit_depth
from twinview.data.preprocessing import Preprocessing
from twinview.errors import TwinviewError, format_parameter, require_extra
from twinview.exporters.base import ExportedModel, create_export_metadata
from twinview.exporters.request import ExportRequest
from twinview.exporters.tracing import trace_model
from twinview.exporters.usage_code import UsageCode, format_pixel_reading, format_result_printing, format_tensor_reading

INPUT_NAME = "images"
PREPROCESSED_NAME = "preprocessed"  # The value that connects the preprocessing graph to the network.
# These keys of the metadata are also properties of their own, as `classes` is.
THRESHOLD_PROPERTY_NAMES = ("decision_threshold", "anomaly_threshold")
DTYPE_BY_BIT_DEPTH = {"8-bit": "uint8", "16-bit": "uint16", "integer": "int16", "float": "float32"}
HIGH_BIT_DEPTHS = ("float", "integer", "16-bit")  # In descending order of the range that each can hold.
# Protobuf cannot serialize a message of 2 GiB. The margin of 64 MiB is for the graph itself.
MAX_EMBEDDED_WEIGHT_BYTES = (2 << 30) - (64 << 20)


def export_onnx(request: ExportRequest) -> ExportedModel:
    """Write an ONNX file and, for a model of about 2 GiB or more, a weights file beside it.

    Args:
        request: The export.

    Returns:
        The staged export.

    Raises:
        TwinviewError: If the ONNX extra is not installed, the network cannot be converted, or int8 is rejected.
    """
    with require_extra("onnx", "Exporting to ONNX"):
        # These two modules import all of the extra's packages, so a missing one is reported before any work is done.
        from twinview.exporters import onnx_preprocessing, onnx_quantization

    network_path = request.staged_path.with_name("network.onnx")
    weights_path = _write_network(request, network_path)
    input_dtype = _select_input_dtype(request)
    preprocessing_graph = None
    if request.options.includes_preprocessing:
        request = replace(request, preprocessing=_add_declared_no_data(request))
        preprocessing_graph = onnx_preprocessing.build_preprocessing_graph(
            request.preprocessing, input_dtype, INPUT_NAME, PREPROCESSED_NAME
        )
    _write_complete_model(request, network_path, preprocessing_graph)

    usage_code = _create_usage_code(request, input_dtype)
    if request.options.includes_preprocessing:
        network_session = onnx_quantization.create_cpu_session(network_path)
    else:
        network_session = usage_code.namespace["session"]

    def forward(images: Tensor) -> list[Tensor]:
        inputs = {_get_network_input_name(request): images.contiguous().numpy()}
        outputs = network_session.run(request.value_output_names, inputs)
        return [torch.from_numpy(output) for output in outputs]

    return ExportedModel(forward, usage_code, request.output_names, weights_path)


def _get_network_input_name(request: ExportRequest) -> str:
    return PREPROCESSED_NAME if request.options.includes_preprocessing else INPUT_NAME


def _write_network(request: ExportRequest, path: Path) -> Path | None:
    """Write the network without its preprocessing, and return the path of its weights file if it has one."""
    from onnxscript import ir

    from twinview.exporters.onnx_quantization import quantize_network

    network = _convert_network(request)
    if request.options.is_quantized:
        float_path = path.parent / "int8" / "float32.onnx"
        float_path.parent.mkdir()
        has_external_data = _save_network(network, float_path, "float32.data") is not None
        network = ir.load(quantize_network(float_path, request, has_external_data))
    return _save_network(network, path, f"{request.final_path.name}.data")


def _convert_network(request: ExportRequest) -> Any:
    """Convert the traced network to an `onnx_ir.Model`."""
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    with _suppress_converter_output():
        try:
            program: Any = torch.onnx.export(
                trace_model(request),
                input_names=[_get_network_input_name(request)],
                output_names=request.output_names,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise TwinviewError(
                f"torch.onnx cannot convert {request.model.name}. "
                f"Try {format_parameter('format', 'torch')} or {format_parameter('format', 'timm')}."
            ) from error
    ClearMetadataAndDocStringPass()(program.model)  # The converter's annotations include source paths.
    return program.model


@contextmanager
def _suppress_converter_output() -> Iterator[None]:
    """Hide torch.onnx's warnings, and keep what it prints out of stdout, which may hold the command's JSON."""
    converter_logger = logging.getLogger("torch.onnx")
    previous_level = converter_logger.level
    converter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            yield
    finally:
        converter_logger.setLevel(previous_level)


def _save_network(network: Any, path: Path, weights_filename: str) -> Path | None:
    """Save an `onnx_ir.Model`, and return the path of its weights file if they are too large to embed."""
    from onnxscript import ir

    weight_bytes = sum(value.const_value.nbytes for value in network.graph.initializers.values())
    if weight_bytes <= MAX_EMBEDDED_WEIGHT_BYTES:
        ir.save(ir.external_data.load_to_model(network), path)
        return None
    ir.save(network, path, external_data=weights_filename)
    return path.with_name(weights_filename)


def _write_complete_model(request: ExportRequest, network_path: Path, preprocessing_graph: Any) -> None:
    """Write the staged export: the network with its metadata, after `preprocessing_graph` unless that is None."""
    import onnx

    onnx_model = onnx.load(network_path, load_external_data=False)
    if preprocessing_graph is not None:
        _prepend_graph(preprocessing_graph, onnx_model.graph)
    onnx.helper.set_model_props(onnx_model, _create_model_properties(request))
    onnx.save(onnx_model, request.staged_path, "protobuf")


def _prepend_graph(first: Any, second: Any) -> None:
    """Make `second` take the input of `first`, whose output has the name of `second`'s input.

    `onnx.compose.merge_models` validates its result, for which it looks for external data in the working directory.
    """
    for node in reversed(first.node):
        second.node.insert(0, node)
    second.initializer.extend(first.initializer)
    second.input[0].CopyFrom(first.input[0])


def _create_model_properties(request: ExportRequest) -> dict[str, str]:
    metadata = create_export_metadata(request)
    properties: dict[str, object] = {"twinview": metadata}
    properties |= {name: metadata.get(name) for name in THRESHOLD_PROPERTY_NAMES if name in metadata}
    if request.classes:
        properties["classes"] = request.classes
    if request.options.outputs_feature_maps:
        extractor = request.model.feature_maps()
        properties["strides"] = extractor.strides
        properties["channels"] = extractor.channels
    return {name: json.dumps(value) for name, value in properties.items()}


def _select_input_dtype(request: ExportRequest) -> np.dtype[Any]:
    """Select the type of the sampled files. Among several bit depths, it is the one with the largest range."""
    windows = request.preprocessing.windows
    file_dtypes = request.file_sample.dtypes if request.file_sample else set()
    for bit_depth in HIGH_BIT_DEPTHS:
        dtypes = [dtype for dtype in file_dtypes if get_bit_depth(np.empty(0, dtype)) == bit_depth]
        if bit_depth in windows and dtypes:
            return np.dtype(np.float32) if bit_depth == "float" else np.result_type(*dtypes)
    return np.dtype(DTYPE_BY_BIT_DEPTH[min(windows, default="8-bit")])


def _add_declared_no_data(request: ExportRequest) -> Preprocessing:
    """Add the no-data values that the sampled files declare to the windows, since a graph cannot read a file's tags."""
    if request.file_sample is None:
        return request.preprocessing
    declared_values = request.file_sample.no_data
    windows = {
        bit_depth: replace(window, no_data=sorted({*window.no_data, *declared_values.get(bit_depth, ())}))
        for bit_depth, window in request.preprocessing.windows.items()
    }
    return replace(request.preprocessing, windows=windows)


def _create_usage_code(request: ExportRequest, input_dtype: np.dtype[Any]) -> UsageCode:
    def format_loading(path: str) -> list[str]:
        return ["import json, onnxruntime", f"session = onnxruntime.InferenceSession({path!r})"]

    if request.options.includes_preprocessing:
        lines = format_pixel_reading(request, input_dtype.name)
    else:
        lines = format_tensor_reading(request)
    lines.append(f'[{", ".join(request.output_names)}] = session.run(None, {{"{INPUT_NAME}": images}})')
    lines += format_result_printing(request, 'json.loads(session.get_modelmeta().custom_metadata_map["classes"])')
    return UsageCode(request, format_loading, lines, request.value_output_names)
