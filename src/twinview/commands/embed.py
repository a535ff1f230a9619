"""The `embed` command."""

from typing import NotRequired, TypedDict

from twinview.checkpoint.loading import EncoderLike, resolve_encoder
from twinview.commands.result import create_result
from twinview.commands.types import (
    AnnotationsPath,
    FrameRate,
    ImageSize,
    LabelColumn,
    OptionalOutputPath,
    Overwrite,
    PathColumn,
)
from twinview.config.types import OutputLayer, Precision, ResizeMode
from twinview.data.factory import DataSource
from twinview.inference.job import open_inference_job
from twinview.inference.part_computation import Computation
from twinview.inference.result_files import EMBEDDING_COLUMN
from twinview.inference.result_table import Columns, ResultTable
from twinview.models.embedding import resolve_precision
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.typing import FloatArray
from twinview.utils.validation import validate_argument

OUTPUT_SUFFIXES = (".npz", ".csv", ".parquet")


class EmbedResult(TypedDict):
    """The result of `embed`.

    Attributes:
        images: Number of embedded images, N.
        size: The embedding dimension, D.
        skipped: The reason for skipping each unreadable file, by path.
        out: The file or directory that was written.
        paths: Without `out`, the path of each image.
        embeddings: Without `out`, the embeddings, of shape (N, D).
    """

    images: int
    size: int
    skipped: dict[str, str]
    out: NotRequired[str]
    paths: NotRequired[list[str]]
    embeddings: NotRequired[FloatArray]


@manage_cpu_resources
def embed(
    model: EncoderLike,
    data: DataSource,
    out: OptionalOutputPath = None,
    *,
    layer: OutputLayer = "h",
    image_size: ImageSize = None,
    fit: ResizeMode | None = None,
    precision: Precision | None = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> EmbedResult:
    """Compute one embedding per image.

    Under `torchrun`, a call with `out` divides the images among the processes, which must all make the same call.

    Args:
        model: A run directory, the timm name of a pretrained model, or an `Encoder`.
        data: A directory of images, a manifest, the name of a benchmark, or images in memory.
        out: A file (.npz, .csv or .parquet), or a directory that ends in "/" for Parquet parts, which a rerun resumes.
            If None, the result holds the embeddings.
        layer: "h" for the representation, or "z" for the output of the projection head.
        image_size: Input size of the model in pixels. Default: its saved size.
        fit: "whole" to resize the whole image, or "crop" to crop its center. Default: as in training.
        precision: "bf16" is faster on hardware that supports it, and accurate to 2 or 3 digits. Default: "fp16" on
            CUDA. Elsewhere it is "fp32", or the fastest precision for an adapted model.
        path_column: The manifest column that holds the image paths, if its header is not recognized.
        label_column: The manifest column that holds the labels, or several one-hot columns.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        overwrite: Replace an output file that twinview did not write, or that has been edited since.

    Returns:
        A dict with `images`, `size` and `skipped`. If `out` is None, it also has `paths` and `embeddings`, an array
        of shape (N, D).

    Raises:
        TwinviewError: If an argument is invalid, no image can be read, or `out` must not be replaced.
    """
    layer = validate_argument("layer", layer, OutputLayer)
    source_options = {"path_column": path_column, "label_column": label_column, "annotations": annotations, "fps": fps}
    with open_inference_job(model, data, out, OUTPUT_SUFFIXES, source_options, device, overwrite) as job:
        encoder = resolve_encoder(job.load_model(model, image_size), fit=fit)

        def compute_columns(features: FloatArray) -> Columns:
            embeddings = encoder.apply_adapter(features)
            return {EMBEDDING_COLUMN: embeddings if layer == "h" else encoder.apply_head(embeddings)}

        def finish(table: ResultTable) -> EmbedResult:
            result = EmbedResult(images=table.row_count, size=encoder.get_output_dim(layer), skipped=table.skipped)
            names = ["path", EMBEDDING_COLUMN]
            if out is not None:
                return {**result, "out": job.write_table(table, names)}
            paths, embeddings = table.read_columns(names).values()
            return {**result, "paths": paths, "embeddings": embeddings}

        computation = Computation(encoder, resolve_precision(encoder, precision), compute_columns, settings=(layer,))
        return create_result("embed", job.run(computation, finish), job.data.listed_dataset)
