"""Measure several runs on the same images, and write their curves and scores as one page."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypedDict

from twinview.checkpoint.metadata import MetricsRecord
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError
from twinview.evaluation.inferred_labels import remove_inferred_labels
from twinview.evaluation.leakage import find_labels_leaked_into_features
from twinview.experiments.definitions import Arm, ResultRow
from twinview.experiments.figures import create_tradeoff_chart
from twinview.experiments.measurement import EvaluationSet
from twinview.experiments.ranking import compute_accuracy_interval
from twinview.experiments.summary_table import VIEWS_PER_UNIT, aggregate_seeds, format_table_cells
from twinview.models.encoder import Encoder
from twinview.reporting.charts import Chart
from twinview.reporting.html import write_html
from twinview.training.diagnostics import diagnose_run
from twinview.utils.output_file import OutputFile


class ComparisonResult(TypedDict):
    """The result of `report` for several runs.

    Attributes:
        out: The path of the HTML file.
        runs: For each run, its name as `series`, its `method`, `verdict`, `seconds` and `million_views`, and the
            metrics that could be measured: `top1` with its `interval`, `knn_top1`, `uniformity`, `tolerance`,
            `alignment` and `effective_rank`.
        notes: Sentences on what the scores mean, and on what could not be measured.
    """

    out: str
    runs: list[ResultRow]
    notes: list[str]


class ComparedRun(NamedTuple):
    """One run of a comparison.

    Attributes:
        directory: Its files.
        model: Its encoder, or None if that cannot be loaded.
    """

    directory: RunDirectory
    model: Encoder | None


def write_run_comparison(
    runs: Sequence[ComparedRun], dataset: ImageDataset | None, output: OutputFile
) -> ComparisonResult:
    """Compare runs of `pretrain` or `adapt`.

    Args:
        runs: Two or more different runs.
        dataset: The images to measure the encoders on. Without them, only logged metrics are shown.
        output: The HTML file to write.

    Returns:
        The table that the page shows.

    Raises:
        TwinviewError: If a run has no readable metrics, or `output` cannot be written.
    """
    names = [run.directory.path.name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.directory.path) for run in runs]
    histories = [run.directory.read_metrics() for run in runs]
    rows = [_summarize_log(*arguments) for arguments in zip(names, runs, histories, strict=True)]
    notes = [] if dataset is None else _add_measurements(rows, runs, dataset)
    knn_sample_sizes = {record["knn_images"] for history in histories for record in history if "knn_images" in record}
    if len(knn_sample_sizes) > 1:
        notes.append("The kNN curves were measured on samples of different sizes, so their levels are not comparable.")

    charts = []
    if knn_sample_sizes or any("top1" in row for row in rows):
        charts += [_create_accuracy_chart(rows, histories, axis) for axis in ("seconds", "million_views")]
    if any("tolerance" in row for row in rows):
        charts.append(create_tradeoff_chart(rows))
    table = format_table_cells(rows, "run")
    write_html("run_comparison.html", output, title="Comparison of runs", notes=notes, charts=charts, table=table)
    return ComparisonResult(out=str(output.path), runs=rows, notes=notes)


def _summarize_log(name: str, run: ComparedRun, history: Sequence[MetricsRecord]) -> ResultRow:
    if not history:
        raise TwinviewError(f"Cannot compare {name}, because {run.directory.metrics_path} is empty or corrupt.")
    metadata = run.directory.read_metadata()
    is_adapted = metadata.is_trained_on_cached_features
    last_record = history[-1]  # An earlier value, such as one from before an extension, describes other weights.
    recipe = metadata.recipe
    return {
        "series": name,
        "value": "",
        "method": "adapt" if is_adapted else recipe.method,
        "verdict": diagnose_run(history, {}, metadata, is_adapted)[0].name,
        "steps": last_record["step"],
        "million_views": last_record["step"] * recipe.batch_size * recipe.total_view_count / VIEWS_PER_UNIT,
        **{key: last_record[key] for key in ("seconds", "knn_top1", "alignment") if key in last_record},
    }


def _add_measurements(rows: Sequence[ResultRow], runs: Sequence[ComparedRun], dataset: ImageDataset) -> list[str]:
    """Add the metrics of each available model to its row, and return the notes."""
    notes = []
    evaluation_set = None
    for row, run in zip(rows, runs, strict=True):
        if run.model is None:
            continue
        if evaluation_set is None:
            evaluation_set = _create_evaluation_set(dataset, run.model)
            notes.append(_describe_evaluation(evaluation_set, dataset))
        model_set = evaluation_set.decode_for(run.model)
        measurements = model_set.measure_model(run.model, Arm("", "", {}), False)
        if split := evaluation_set.split:
            if find_labels_leaked_into_features(model_set.decoded, run.model)[split.test_indices].any():
                notes.append(
                    f"{row['series']} has no top-1, because it was trained on labels of the scored images, or of "
                    "their duplicates or groups."
                )
                del measurements["top1"]
            else:
                row["interval"] = compute_accuracy_interval(aggregate_seeds([row | measurements])[0], split)
        del measurements["hits"]
        row.update(measurements)
    return notes


def _create_evaluation_set(dataset: ImageDataset, model: Encoder) -> EvaluationSet:
    """Sample the images, without their labels if those leave no image to score."""
    with suppress(TwinviewError):
        evaluation_set = EvaluationSet.from_dataset(remove_inferred_labels(dataset), model)
        if evaluation_set.split is None or len(evaluation_set.split.test_indices):
            return evaluation_set
    return EvaluationSet.from_dataset(replace(dataset, labels=[None] * len(dataset)), model)


def _describe_evaluation(evaluation_set: EvaluationSet, dataset: ImageDataset) -> str:
    split = evaluation_set.split
    if split is None:
        return f"{dataset.name} has too few class labels to measure accuracy and tolerance."
    metric = "balanced accuracy" if split.metric == "mean_per_class" else "accuracy"
    return (
        f"Top-1 is the {metric} of a linear probe on {len(split.test_indices):,} images of {dataset.name}, from "
        f"{split.test_description}. Its interval does not cover the variation between seeds."
    )


def _create_accuracy_chart(rows: Sequence[ResultRow], histories: Sequence[Sequence[MetricsRecord]], axis: str) -> Chart:
    """Plot accuracy against the row key `axis`, which is "seconds" or "million_views"."""
    axis_label = "training time (s)" if axis == "seconds" else "views seen (millions)"
    caption = "Lines are kNN accuracy during training. Stars are the final linear probe."
    chart = Chart(f"Accuracy by {axis_label}", caption)
    with chart.create_axes(axis_label, "accuracy (%)") as axes:
        for row, history in zip(rows, histories, strict=True):
            records = [record for record in history if "knn_top1" in record]
            views_per_step = row["million_views"] / row["steps"]
            positions = [record[axis] if axis == "seconds" else record["step"] * views_per_step for record in records]
            (line,) = axes.plot(positions, [record["knn_top1"] for record in records], marker=".", label=row["series"])
            if "top1" in row and axis in row:
                axes.plot(row[axis], row["top1"], marker="*", markersize=10, color=line.get_color())
        axes.set_xlim(left=0)
    return chart
