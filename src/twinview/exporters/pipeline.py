"""The steps of an export: stage it, verify it, and only then move it to its destination."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.image_dataset import ImageDataset
from twinview.data.preprocessing import Preprocessing
from twinview.data.samples import select_existing_identifiers
from twinview.errors import TwinviewError, format_parameter
from twinview.exporters.base import ExportedModel, ExportMetadata, create_export_metadata
from twinview.exporters.file_sample import CHECKED_FILE_COUNT, create_file_sample, select_diverse_images
from twinview.exporters.onnx_exporter import export_onnx
from twinview.exporters.request import ExportOptions, ExportRequest
from twinview.exporters.timm_exporter import TIMM_FILENAMES, export_timm
from twinview.exporters.torch_exporter import export_torch_program
from twinview.exporters.torchvision_exporter import export_torchvision
from twinview.exporters.transformers_exporter import TRANSFORMERS_FILENAMES, export_transformers
from twinview.exporters.verification import VerificationResult, verify_export
from twinview.models.embedding import decode_dataset, resolve_preprocessing
from twinview.models.encoder import Encoder
from twinview.utils import hardware
from twinview.utils.atomic_io import create_staging_directory
from twinview.utils.output_file import OutputFile

EXPORTERS: dict[str, Callable[[ExportRequest], ExportedModel]] = {
    "timm": export_timm,
    "transformers": export_transformers,
    "torchvision": export_torchvision,
    "torch": export_torch_program,
    "onnx": export_onnx,
}
# These formats save a graph or code, which includes the standardization. The others save only weights, for a model that
# their library builds.
COMPLETE_FORMATS = ("torch", "onnx", "transformers")
DIRECTORY_FILENAMES: dict[str, Sequence[str]] = {"timm": TIMM_FILENAMES, "transformers": TRANSFORMERS_FILENAMES}
# Bounds the images that are decoded for int8, which leaves 192 to validate on, and the paths that are looked up.
MAX_SAMPLE_SIZE = 256
# Added to the size at which the usage code reads images for feature maps. A traced graph rejects an input whose last
# map would be a single pixel, and this is twice the largest stride of a ResNet.
FEATURE_MAP_SIZE_MARGIN = 64


class ExportDestination:
    """The files that an export will occupy. They are checked on creation, before any work is spent on the export.

    Args:
        path: The file to write, or the directory for a key of `DIRECTORY_FILENAMES`.
        export_format: A key of `EXPORTERS`.
        overwrite: Whether to replace files that twinview did not write.
        input_paths: The files of the model, which are never replaced.

    Raises:
        TwinviewError: If a file exists and must not be replaced.
    """

    def __init__(self, path: Path, export_format: str, overwrite: bool, input_paths: Sequence[Path]) -> None:
        self.path = path
        self.export_format = export_format
        self._overwrite = overwrite
        self._input_paths = input_paths
        is_directory = export_format in DIRECTORY_FILENAMES
        self._extra_file_directory = path if is_directory else path.parent
        relative_paths = DIRECTORY_FILENAMES.get(export_format, ("",))
        self._outputs = {name: OutputFile(path / name, overwrite, input_paths) for name in relative_paths}

    def move_files(self, staged_path: Path, staged_extra_paths: Sequence[Path]) -> list[Path]:
        """Move a verified export into place. Nothing is moved unless every extra file may be written.

        Args:
            staged_path: The staged file or directory.
            staged_extra_paths: Staged files that the export needs beside it.

        Returns:
            The final paths of the extra files.

        Raises:
            TwinviewError: If a file exists and must not be replaced.
        """
        extra_outputs = {
            path: OutputFile(self._extra_file_directory / path.name, self._overwrite, self._input_paths)
            for path in staged_extra_paths
        }
        main_outputs = {staged_path / name: output for name, output in self._outputs.items()}
        for source, output in (extra_outputs | main_outputs).items():
            with output.write_atomically() as temporary_path:
                shutil.move(source, temporary_path)
        return [output.path for output in extra_outputs.values()]


@dataclass(frozen=True)
class ExportSummary:
    """The outcome of a successful export.

    Attributes:
        metadata: The description of its input and output.
        output_names: Its outputs, in order.
        verification: How closely the export matches the model.
        extra_paths: Files that the usage code needs besides the export itself.
        usage_code: Python code that loads the export and runs it on an image file.
    """

    metadata: ExportMetadata
    output_names: list[str]
    verification: VerificationResult
    extra_paths: list[Path]
    usage_code: str


def export_model(
    model: Encoder, destination: ExportDestination, options: ExportOptions, dataset: ImageDataset | None
) -> ExportSummary:
    """Write and verify an export. If verification fails, the destination is unchanged.

    Args:
        model: The model, on the CPU and in eval mode.
        destination: Where to write it, and in which format.
        options: The variant to export.
        dataset: Images to verify it on. If None, the images of the model's run are used where they still exist.

    Returns:
        The metadata, the verification errors, the extra files and the usage code.

    Raises:
        TwinviewError: If the format cannot represent the model, or the export does not match the model.
    """
    _check_format_supports_model(model, destination.export_format, options)
    with (
        create_staging_directory(destination.path.parent) as staging_directory,
        hardware.preserve_random_state(model.device),  # timm and torchvision initialize their networks at random.
    ):
        sample = _select_images(model, dataset, MAX_SAMPLE_SIZE if options.is_quantized else CHECKED_FILE_COUNT)
        preprocessing = _select_preprocessing(model, sample, options)
        request = ExportRequest(
            model=model,
            options=options,
            staged_path=staging_directory / "model",
            final_path=destination.path,
            images=sample,
            file_sample=create_file_sample(sample, preprocessing, staging_directory) if len(sample) else None,
            preprocessing=preprocessing,
        )
        exported = EXPORTERS[destination.export_format](request)
        verification = verify_export(request, exported)
        usage_code = exported.usage_code.format_code()
        staged_extra_paths = [path for path in (exported.weights_path, exported.usage_code.decoder_path) if path]
        output_names = exported.output_names
        del exported  # Its runtime may hold the staged files open, and Windows cannot move an open file.
        extra_paths = destination.move_files(request.staged_path, staged_extra_paths)
    return ExportSummary(create_export_metadata(request), output_names, verification, extra_paths, usage_code)


def find_unsupported_component(model: Encoder) -> str | None:
    """Find what prevents a model's export to a format that saves only weights.

    Args:
        model: The model.

    Returns:
        The component as a noun phrase, or None if there is none.
    """
    if model.anomaly_detector is not None:
        return "the anomaly detector"
    if model.spec.has_adapter or model.spec.orientations > 1:
        return "the adapter or the rotation averaging"
    return None


def _check_format_supports_model(model: Encoder, export_format: str, options: ExportOptions) -> None:
    if export_format in COMPLETE_FORMATS or options.outputs_feature_maps:
        return
    if component := find_unsupported_component(model):
        raise TwinviewError(
            f"{format_parameter('format', export_format)} cannot represent {component} of {model.name}. "
            f"Use {format_parameter('format', 'transformers')}, {format_parameter('format', 'torch')} or "
            f"{format_parameter('format', 'onnx')}."
        )


def _select_images(model: Encoder, dataset: ImageDataset | None, max_count: int) -> ImageDataset:
    """Select readable images from `dataset` or, failing that, from the files that the model was trained on."""
    if dataset is not None:
        return decode_dataset(model, select_diverse_images(dataset, max_count)).images
    candidates = select_diverse_images(
        ImageDataset.from_paths(model.name, _read_training_paths(model)), MAX_SAMPLE_SIZE
    )
    existing = candidates.select_paths(select_existing_identifiers(candidates.paths))
    sample = select_diverse_images(existing, max_count)
    if not len(sample):
        return sample
    try:
        return decode_dataset(model, sample).images
    except TwinviewError:  # The paths now hold files that the model cannot use.
        return sample.select_subset([])


def _read_training_paths(model: Encoder) -> list[str]:
    if model.provenance.run_directory is None:
        return []
    run = RunDirectory(model.provenance.run_directory)
    return run.read_image_paths() if run.manifest_path.exists() else []


def _select_preprocessing(model: Encoder, dataset: ImageDataset, options: ExportOptions) -> Preprocessing:
    """Return the preprocessing that `predict` would apply to `dataset`, at the size that the usage code needs."""
    preprocessing = resolve_preprocessing(model, dataset) if len(dataset) else model.spec.create_preprocessing({})
    if options.outputs_feature_maps:
        size = model.spec.image_size + (FEATURE_MAP_SIZE_MARGIN if model.spec.accepts_any_size else 0)
        return replace(preprocessing, height=size, width=size)
    return preprocessing
