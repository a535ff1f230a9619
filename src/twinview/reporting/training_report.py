"""The HTML report on the health of a self-supervised run."""

import time
from dataclasses import asdict
from statistics import median
from typing import TypedDict

from twinview.checkpoint.metadata import MetricsRecord
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.method_fields import CONTRASTIVE_METHODS, get_unused_fields
from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError
from twinview.models.encoder import Encoder
from twinview.reporting.html import write_html
from twinview.reporting.report_data import compute_report_data
from twinview.training.custom_components import AugmentFunction
from twinview.training.diagnostics import diagnose_run
from twinview.utils.logging import logger
from twinview.utils.output_file import OutputFile

REPORT_FILENAME = "report.html"
# The maximum number of images that a report embeds. The report at the end of training uses fewer, because the user is
# waiting for the model.
MAX_SAMPLE_SIZE = 4000
DEFAULT_REPORT_SAMPLE_SIZE = 600
# An encoder slower than this gets a proportionally smaller sample, down to a tenth, so that a report takes seconds.
FULL_SAMPLE_IMAGES_PER_SECOND = 1000
MAX_SAMPLE_REDUCTION = 10


class ReportResult(TypedDict):
    """The diagnosis of a run.

    Attributes:
        out: The path of the HTML file.
        verdict: The name of the main finding, such as "healthy" or "collapsed".
        headline: The titles of all findings.
        findings: Each finding's `name`, `title`, `evidence`, `advice` and `is_fault`, the main one first.
        figures: The metrics that were measured on a sample of images, with its size as `inspected`.
    """

    out: str
    verdict: str
    headline: str
    findings: list[dict[str, str | bool]]
    figures: MetricsRecord


def write_default_report(
    model: Encoder, dataset: ImageDataset, augment: AugmentFunction | None, include_images: bool
) -> None:
    """Write report.html into a finished run's directory, unless it is already there and up to date.

    The model is already saved, so a `TwinviewError` is logged as a warning and not raised.

    Args:
        model: The trained encoder, which must have a run directory.
        dataset: The images to sample from.
        augment: The run's custom augmentation, if it had one.
        include_images: Show training images on the page.
    """
    run_path = model.provenance.run_directory
    assert run_path is not None
    report_path = run_path / REPORT_FILENAME
    # An extended run has a model that is newer than its report.
    if report_path.exists() and report_path.stat().st_mtime >= RunDirectory(run_path).model_path.stat().st_mtime:
        return
    start_time = time.perf_counter()
    try:
        output = OutputFile(report_path, use_local_registry=True)
        result = write_training_report(
            RunDirectory(run_path), output, model, dataset, augment, DEFAULT_REPORT_SAMPLE_SIZE, include_images
        )
    except TwinviewError as error:
        logger.warning(f"The run is saved, but its report could not be written: {error}")
        return
    logger.info(f"{result['headline']} Wrote {result['out']} in {time.perf_counter() - start_time:.1f} s.")


def write_training_report(
    run: RunDirectory,
    output: OutputFile,
    model: Encoder | None = None,
    dataset: ImageDataset | None = None,
    augment: AugmentFunction | None = None,
    max_sample_size: int = MAX_SAMPLE_SIZE,
    include_images: bool = False,
) -> ReportResult:
    """Diagnose a run from its logged metrics and, given its model and images, from a sample of embeddings.

    Args:
        run: A run of `pretrain` or `adapt`.
        output: The HTML file to write.
        model: The run's encoder. Without it, the report uses only the logged metrics.
        dataset: The images to sample from. Without it, the report uses only the logged metrics.
        augment: The run's custom augmentation, if it had one.
        max_sample_size: The maximum number of images to embed.
        include_images: Show training images on the page.

    Returns:
        The diagnosis that the page shows.

    Raises:
        TwinviewError: If the run has no readable metrics, fewer than 2 images are readable, or `output` cannot be
            written.
    """
    from twinview.reporting import report_figures  # matplotlib is slow to import, and training does not need it.

    metadata = run.read_metadata()
    recipe = metadata.recipe
    history = run.read_metrics()
    if not history:
        raise TwinviewError(
            f"Cannot write a report, because {run.metrics_path} is empty or corrupt. The model is not affected."
        )
    views_per_second = median(record["views_per_second"] for record in history)
    sample_metrics: MetricsRecord = {}
    embedding_charts = []
    image_grids = None
    evaluation = None
    if model is not None and dataset:
        sample_size = _select_sample_size(recipe, views_per_second, max_sample_size)
        report_data = compute_report_data(model, metadata, dataset, augment, sample_size)
        sample_metrics = report_data.sample_metrics | {"inspected": len(report_data.embeddings)}
        temperature = recipe.temperature if recipe.method in CONTRASTIVE_METHODS else None
        embedding_charts = report_figures.create_embedding_charts(report_data, temperature)
        evaluation = report_data.evaluation
        if include_images:
            lacks_custom_augmentation = "augment" in metadata.component_fingerprints and augment is None
            include_views = not (model.spec.has_adapter or lacks_custom_augmentation)
            image_grids = report_figures.create_image_grid_urls(report_data, include_views)

    findings = diagnose_run(history, sample_metrics, metadata, is_adapted=metadata.is_trained_on_cached_features)
    unused_fields = get_unused_fields(recipe.method)
    write_html(
        "training_report.html",
        output,
        title=run.path.name,
        metadata=metadata,
        config_values={name: value for name, value in asdict(recipe).items() if name not in unused_fields},
        final_metrics=history[-1],
        views_per_second=views_per_second,
        findings=findings,
        training_charts=report_figures.create_training_charts(history),
        sample_metrics=sample_metrics,
        embedding_charts=embedding_charts,
        image_grids=image_grids,
        evaluation=evaluation,
        skipped_files=list(run.read_manifest().skipped.items()),
    )
    return ReportResult(
        out=str(output.path),
        verdict=findings[0].name,
        headline=" ".join(f"{finding.title}." for finding in findings),
        findings=[finding._asdict() for finding in findings],
        figures=sample_metrics,
    )


def _select_sample_size(recipe: Recipe, views_per_second: float, max_sample_size: int) -> int:
    """Scale the sample with the training throughput, converted from the view size to the inference size."""
    images_per_second = views_per_second * (recipe.training_size / recipe.image_size) ** 2
    sample_size = images_per_second * max_sample_size / FULL_SAMPLE_IMAGES_PER_SECOND
    return round(min(max_sample_size, max(max_sample_size / MAX_SAMPLE_REDUCTION, sample_size)))
