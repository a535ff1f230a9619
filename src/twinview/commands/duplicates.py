"""The `duplicates` command."""

from typing import TypedDict

from twinview.checkpoint.loading import EncoderLike, resolve_encoder
from twinview.commands.result import create_result
from twinview.commands.types import AnnotationsPath, FrameRate, ImageSize, LabelColumn, Overwrite, PathColumn
from twinview.config.types import PositiveFraction
from twinview.curation.deduplication import decode_thumbnails, list_duplicate_paths
from twinview.data.factory import DataSource, load_dataset
from twinview.data.writers import write_result_manifest
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument

# Converts `1 - threshold` to a multiple of the allowed difference, so that the default threshold of 0.9 gives 1.
TOLERANCE_SCALE = 10


class DuplicatesResult(TypedDict):
    """The result of `duplicates`.

    Attributes:
        groups: The paths of each group of duplicates, the largest image first.
        images: The number of images that were compared.
        out: The file that was written, if any.
        skipped: The reason for each file that could not be used, by path.
    """

    groups: list[list[str]]
    images: int
    out: str | None
    skipped: dict[str, str]


@manage_cpu_resources
def duplicates(
    model: EncoderLike,
    data: DataSource,
    out: PathLike | None = None,
    *,
    threshold: float = 0.9,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> DuplicatesResult:
    """Group duplicate images, including resized and recompressed ones. No input file is modified.

    Images are compared by their pixels, because an encoder is trained to be invariant to much of what distinguishes
    two images.

    Args:
        model: A run directory, a model file, the name of a pretrained model, or an `Encoder`. It supplies only the
            intensity windows for images of more than 8 bits.
        data: The images to compare: a directory, a manifest, or images in memory.
        out: A CSV file (.csv) of paths and group numbers.
        threshold: How closely duplicates must agree, in (0, 1]. 0.8 allows twice the difference of 0.9, and 1 none.
        image_size: The input resolution in pixels. By default it is the model's own.
        path_column: The manifest column that holds the image paths. By default it is detected.
        label_column: The manifest column, or columns, that hold the labels. By default they are detected.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to run on, such as "cpu" or "cuda". By default it is the fastest available.
        overwrite: Replace `out` even if twinview did not write it or it has been edited.

    Returns:
        The groups of two or more duplicates.

    Raises:
        TwinviewError: If `threshold` is out of range, the model or the images cannot be read, or `out` cannot be
            written.
    """
    tolerance = TOLERANCE_SCALE * (1 - validate_argument("threshold", threshold, PositiveFraction))
    dataset = load_dataset(
        data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    ).drop_repeated_paths()
    output = None if out is None else OutputFile.from_argument(out, [".csv"], overwrite, dataset.iterate_input_files())
    thumbnails = decode_thumbnails(dataset, resolve_encoder(model, device, image_size).spec.intensity_windows)
    groups = list_duplicate_paths(thumbnails, tolerance)

    if output:
        rows = ([path, group_number] for group_number, paths in enumerate(groups, 1) for path in paths)
        write_result_manifest(output, dataset, ["path", "group"], rows)
    result = DuplicatesResult(
        groups=groups, images=len(thumbnails), out=str(output.path) if output else None, skipped=thumbnails.skipped
    )
    return create_result("duplicates", result, dataset)
