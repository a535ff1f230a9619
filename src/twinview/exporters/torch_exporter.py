"""Export as a `torch.export` program, which needs only torch to load."""

import json

import torch
from torch import Tensor

from twinview.exporters.base import ExportedModel, create_export_metadata
from twinview.exporters.request import ExportRequest
from twinview.exporters.tracing import trace_model
from twinview.exporters.usage_code import create_torch_usage_code


def export_torch_program(request: ExportRequest) -> ExportedModel:
    """Write a .pt2 archive that holds the traced network and, in twinview.json, its metadata.

    Args:
        request: The export.

    Returns:
        The staged export.

    Raises:
        TwinviewError: If the network cannot be traced.
    """
    extra_files = {"twinview.json": json.dumps(create_export_metadata(request))}
    with request.staged_path.open("wb") as file:
        torch.export.save(trace_model(request), file, extra_files=extra_files)
    # Tracing records incidental facts as guards, such as which edge was longer, and those reject other shapes.
    module_arguments = "check_guards=False" if request.options.outputs_feature_maps else ""

    def format_loading(path: str) -> list[str]:
        # Given a path in place of a file, torch requires the extension .pt2.
        return [
            "import torch",
            f'with open({path!r}, "rb") as file:',
            f"    model = torch.export.load(file).module({module_arguments})",
        ]

    usage_code = create_torch_usage_code(request, format_loading, needs_standardization=False, is_traced=True)
    network = usage_code.namespace["model"]
    if request.options.outputs_feature_maps or len(request.output_names) == 1:
        return ExportedModel(network, usage_code, request.output_names)

    def forward(images: Tensor) -> list[Tensor]:
        outputs = dict(zip(request.output_names, network(images), strict=True))
        return [outputs[name] for name in request.value_output_names]

    return ExportedModel(forward, usage_code, request.output_names)
