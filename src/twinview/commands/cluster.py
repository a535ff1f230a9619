"""The `cluster` command."""

from typing import NotRequired, TypedDict

import numpy as np

from twinview.checkpoint.loading import EncoderLike, list_model_files, resolve_encoder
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
from twinview.curation.clustering import cluster_features
from twinview.data.factory import DataSource, load_dataset
from twinview.data.writers import write_result_manifest
from twinview.errors import TwinviewError, format_parameter
from twinview.feature_cache import extract_features
from twinview.reporting.review.cluster_page import write_cluster_page
from twinview.reporting.review.warning_log import record_warnings
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.output_file import OutputFile


class ClusterResult(TypedDict):
    """The result of `cluster`. Clusters are numbered from 1, in descending order of size.

    Attributes:
        sizes: The number of images in each cluster.
        skipped: The reason for each file that could not be used, by path.
        out: The file that was written, if any.
        paths: The clustered images, if no file was written.
        clusters: The cluster number of each of `paths`, if no file was written.
    """

    sizes: list[int]
    skipped: dict[str, str]
    out: NotRequired[str]
    paths: NotRequired[list[str]]
    clusters: NotRequired[list[int]]


@manage_cpu_resources
@record_warnings()
def cluster(
    model: EncoderLike,
    data: DataSource,
    out: OptionalOutputPath = None,
    *,
    count: int | None = None,
    seed: int = 0,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> ClusterResult:
    """Cluster images by k-means on their embeddings. No input file is modified.

    Args:
        model: A run directory, a model file, the name of a pretrained model, or an `Encoder`.
        data: The images to cluster: a directory, a manifest, or images in memory.
        out: A CSV file (.csv) of paths and clusters, or a page (.html) on which naming a cluster labels its images.
            Without it, the result holds the assignments.
        count: The number of clusters. By default it is selected by the silhouette coefficient, from 2 to 50.
        seed: Seeds the sample that k-means is fitted on, and its initialization.
        image_size: The input resolution in pixels. By default it is the model's own.
        path_column: The manifest column that holds the image paths. By default it is detected.
        label_column: The manifest column, or columns, that hold the labels. By default they are detected.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to run on, such as "cpu" or "cuda". By default it is the fastest available.
        overwrite: Replace `out` even if twinview did not write it or it has been edited.

    Returns:
        The cluster sizes, with either the output path or each image's cluster.

    Raises:
        TwinviewError: If `count` is not from 2 to the number of images, the model or the images cannot be read, or
            `out` cannot be written.
    """
    dataset = load_dataset(
        data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    ).drop_repeated_paths()
    output = None
    if out is not None:
        output = OutputFile.from_argument(
            out, [".csv", ".html"], overwrite, dataset.iterate_input_files(), list_model_files(model)
        )
        if output.suffix == ".html" and dataset.is_in_memory:
            raise TwinviewError(
                f"{format_parameter('out', out)} is a labeling page, which needs file paths, but the images of "
                f"{dataset.name} are in memory. Write a .csv file instead."
            )
    features = extract_features(resolve_encoder(model, device, image_size), dataset)
    assignments, similarities = cluster_features(features, count, seed)

    result = ClusterResult(sizes=np.bincount(assignments).tolist(), skipped=features.decoded.skipped)
    paths = features.images.paths
    cluster_numbers = (assignments + 1).tolist()
    if output is None:
        result["paths"] = paths
        result["clusters"] = cluster_numbers
        return create_result("cluster", result, dataset)
    if output.suffix == ".html":
        write_cluster_page(output, dataset, features, assignments, similarities)
    else:
        write_result_manifest(output, dataset, ["path", "cluster"], zip(paths, cluster_numbers, strict=True))
    result["out"] = str(output.path)
    return create_result("cluster", result, dataset)
