"""The commands that select, group and check images. Each docstring is the command's `--help` text."""

from dataclasses import asdict

import twinview
from twinview.cli.formatters.curation import (
    format_anomalies_result,
    format_audit_result,
    format_cluster_result,
    format_duplicates_result,
    format_pick_result,
    format_search_result,
)
from twinview.cli.output import print_result
from twinview.cli.parameters import (
    DEFAULT_SOURCE_OPTIONS,
    DataArgument,
    DeviceCountOption,
    DeviceOption,
    ImageSizeOption,
    JsonFlag,
    ModelArgument,
    OverwriteFlag,
    SourceOptions,
)
from twinview.cli.workers import launch_workers_if_requested
from twinview.config.types import TaskName


def pick(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str,
    count: int = 100,
    task: TaskName | None = None,
    classes: str | None = None,
    seed: int = 0,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Select images to label: representative ones for an encoder, and uncertain ones for a classifier.

    Labels from a manifest or a classifier are carried over, and the selection favors images far from them.

    Args:
        out: A review page (.html), a manifest (.csv) with a label column to fill in, or Label Studio tasks (.json).
        count: Number of images to select.
        task: What the labels are. Default: the task of a trained model or of the existing labels, or else single-label.
        classes: A text file with one class or tag on each line, which the page offers in that order.
        seed: Seed of the selection.
    """
    result = twinview.pick(
        model,
        data,
        out,
        count=count,
        task=task,
        classes=classes,
        seed=seed,
        image_size=image_size,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_pick_result, json)


def anomalies(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str,
    reference: str | None = None,
    false_positive_rate: float = 0.01,
    heatmaps: str | None = None,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    devices: DeviceCountOption = 1,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Score each image for small defects and other unusual regions, without labels. No input file is changed.

    It uses MODEL's anomaly model. If there is none, it fits one on DATA, which may include some defects.

    Args:
        out: A table (.csv or .parquet) with the score of every image, a directory that ends in / for Parquet parts,
            which a rerun resumes, or a page (.html) that shows the highest scores with heat maps.
        reference: Images that are known to be normal. A new anomaly model is fitted on them.
        false_positive_rate: The fraction of new normal images that should exceed the threshold.
        heatmaps: A directory that receives one grayscale PNG per image, at the image's size.
    """
    launch_workers_if_requested(devices, device)
    result = twinview.anomalies(
        model,
        data,
        out,
        reference=reference,
        false_positive_rate=false_positive_rate,
        heatmaps=heatmaps,
        image_size=image_size,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_anomalies_result, json)


def cluster(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str,
    count: int | None = None,
    seed: int = 0,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Cluster images by their embeddings. No input file is changed.

    Args:
        out: A CSV of paths and clusters, or a page (.html) on which naming a cluster labels its images.
        count: Number of clusters. Default: the number, up to 50, that separates them best.
        seed: Seed of the clustering.
    """
    result = twinview.cluster(
        model,
        data,
        out,
        count=count,
        seed=seed,
        image_size=image_size,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_cluster_result, json)


def audit(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str,
    task: TaskName | None = None,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """List outliers, likely label errors, duplicates and leakage between splits. No input file is changed.

    Args:
        out: A CSV of the findings, the most severe first, or a page (.html) on which to review and correct them.
        task: What the labels are. Default: the task of a trained model, or else inferred from the labels.
    """
    result = twinview.audit(
        model, data, out, image_size=image_size, task=task, device=device, overwrite=overwrite, **asdict(source_options)
    )
    print_result(result, format_audit_result, json)


def search(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    query: str,
    top: int = 10,
    out: str | None = None,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """List the images nearest to a query by cosine similarity.

    Args:
        query: An image, or a directory of images.
        top: Number of matches per query.
        out: An image grid of the matches to write (.png).
    """
    result = twinview.search(
        model,
        data,
        query,
        top=top,
        out=out,
        image_size=image_size,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_search_result, json)


def duplicates(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str | None = None,
    threshold: float = 0.9,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Group duplicate images, including resized and recompressed ones. No input file is changed.

    Pixels are compared, because an encoder is trained to ignore much of what distinguishes two images. MODEL supplies
    only the intensity windows for images of more than 8 bits. Each group lists its largest image first.

    Args:
        out: A CSV of paths and groups to write.
        threshold: How closely duplicates must agree. 0.8 allows twice the difference that 0.9 does, and 1 allows none.
    """
    result = twinview.duplicates(
        model,
        data,
        out,
        threshold=threshold,
        image_size=image_size,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_duplicates_result, json)
