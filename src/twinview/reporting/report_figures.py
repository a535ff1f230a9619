"""The charts and image grids of the training report."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from twinview import metrics
from twinview.checkpoint.metadata import MetricsRecord
from twinview.data.decoded_dataset import DecodedDataset
from twinview.ops.linalg import normalize_rows
from twinview.ops.nearest_neighbors import find_nearest_neighbors
from twinview.reporting.charts import REFERENCE_COLOR, Chart
from twinview.reporting.image_grid import compute_tsne_layout, create_image_grid, create_view_grid
from twinview.reporting.report_data import ReportData
from twinview.reporting.thumbnails import encode_data_url
from twinview.utils.typing import Array

MIN_POINTS_WITHOUT_MARKERS = 20  # A shorter curve gets markers, without which a single point would be invisible.
MIN_RELATIVE_SINGULAR_VALUE = 1e-6  # The bottom of the logarithmic axis. Smaller values are float32 noise.
COMPARED_TEMPERATURES = (0.05, 0.1, 0.2, 0.5, 1.0)  # Drawn beside the run's own, to span the usual range.

# The grids' dimensions, in cells, and their cells' sizes, in pixels, fill the width of the page.
VIEW_GRID_ROWS = 4
VIEWS_PER_ROW = 11
NEIGHBOR_GRID_ROWS = 6
NEIGHBORS_PER_ROW = 6
NEIGHBOR_CELL_SIZE = 72
MAP_ROWS = 12
MAP_COLUMNS = 20
MAP_CELL_SIZE = 56


class ImageGridUrls(NamedTuple):
    """Data URLs of the figures that show training images.

    Attributes:
        views: Augmented views, or None if the run's augmentation cannot be reproduced.
        initial_neighbors: Nearest neighbors under the initial weights.
        trained_neighbors: Nearest neighbors under the trained weights.
        tsne_map: The t-SNE layout of the trained embeddings.
    """

    views: str | None
    initial_neighbors: str
    trained_neighbors: str
    tsne_map: str


def create_training_charts(history: Sequence[MetricsRecord]) -> list[Chart]:
    """Plot the logged metrics against the step.

    Args:
        history: The records of metrics.jsonl, at least one.

    Returns:
        Charts of the loss, of the positive's rank and, if they were logged, of alignment and uniformity.
    """
    charts = [_create_loss_chart(history), _create_rank_chart(history)]
    if any("uniformity" in record for record in history):  # Adaptation trains on features, and does not log it.
        charts.append(_create_uniformity_chart(history))
    return charts


def create_embedding_charts(report_data: ReportData, temperature: float | None) -> list[Chart]:
    """Plot the geometry of the trained embeddings.

    Args:
        report_data: The measurements on a sample of images.
        temperature: The run's softmax temperature, or None if its loss has no negatives.

    Returns:
        Charts of the singular values, of the nearest negatives, and of any gradient's distribution over negatives.
    """
    charts = [_create_spectrum_chart(report_data), _create_similarity_chart(report_data.positive_pairs)]
    if temperature is not None:
        charts.append(_create_penalty_chart(report_data.positive_pairs, temperature))
    return charts


def create_image_grid_urls(report_data: ReportData, include_views: bool) -> ImageGridUrls:
    """Render the figures that show training images.

    Args:
        report_data: The measurements on a sample of images.
        include_views: Whether `report_data.loader` reproduces the run's augmentation.

    Returns:
        The figures as data URLs.
    """
    views_url = None
    if include_views:
        indices = np.arange(min(VIEW_GRID_ROWS, len(report_data.loader.decoded)))
        views_url = encode_data_url(create_view_grid(report_data.loader, indices, VIEWS_PER_ROW))
    return ImageGridUrls(
        views=views_url,
        initial_neighbors=_create_neighbor_grid_url(report_data.decoded, report_data.initial_embeddings),
        trained_neighbors=_create_neighbor_grid_url(report_data.decoded, report_data.embeddings),
        tsne_map=_create_tsne_map_url(report_data.decoded, report_data.embeddings),
    )


def _plot_metric(axes: Axes, history: Sequence[MetricsRecord], name: str, **style: Any) -> None:
    """Plot the metric `name` at the steps that logged it, if there are any."""
    records = [record for record in history if name in record]
    if not records:
        return
    if len(records) < MIN_POINTS_WITHOUT_MARKERS and "linestyle" not in style:
        style["marker"] = "."
    axes.plot([record["step"] for record in records], [record[name] for record in records], **style)


def _create_loss_chart(history: Sequence[MetricsRecord]) -> Chart:
    caption = "The minimum depends on the batch size and the temperature. Compare with the gray lines, not with 0."
    if "chance" not in history[-1]:
        caption = "This loss has no known chance level, and a collapsed encoder can make it low. Check uniformity too."
    chart = Chart("Loss", caption)
    with chart.create_axes("step", "loss") as axes:
        _plot_metric(axes, history, "loss", label="loss")
        _plot_metric(axes, history, "chance", label="chance level", color=REFERENCE_COLOR, linestyle="--")
        orthogonal_label = "identical positives, orthogonal negatives"
        _plot_metric(axes, history, "orthogonal", label=orthogonal_label, color=REFERENCE_COLOR, linestyle=":")
    return chart


def _create_rank_chart(history: Sequence[MetricsRecord]) -> Chart:
    chart = Chart("Rank of the positive", "How often a view's positive is among its nearest neighbors in the batch.")
    with chart.create_axes("step", "fraction of views") as axes:
        _plot_metric(axes, history, "top5", label="top-5")
        _plot_metric(axes, history, "top1", label=f"top-1 (final mean rank {history[-1]['mean_rank']:.1f})")
        axes.set_ylim(0, 1.02)
    return chart


def _create_uniformity_chart(history: Sequence[MetricsRecord]) -> Chart:
    chart = Chart(
        "Alignment and uniformity", "Views of one image should converge, while different images stay spread out."
    )
    with chart.create_axes("step", "value on a fixed sample") as axes:
        _plot_metric(axes, history, "uniformity", label="uniformity (higher is better)")
        _plot_metric(axes, history, "alignment", label="alignment (lower is better)")
        axes.set_ylim(0, 4.1)
    return chart


def _create_spectrum_chart(report_data: ReportData) -> Chart:
    chart = Chart("Singular values of h", "A sharp drop indicates dimensional collapse: later dimensions are unused.")
    curves = [("trained", report_data.embeddings, None), ("initial", report_data.initial_embeddings, REFERENCE_COLOR)]
    with chart.create_axes("dimension", "fraction of the largest", left_margin=0.16) as axes:
        for name, embeddings, color in curves:
            singular_values = metrics.singular_values(embeddings)
            relative_values = singular_values / singular_values[0].clamp(min=1e-30)
            axes.semilogy(
                range(1, len(singular_values) + 1),
                relative_values.clamp(min=MIN_RELATIVE_SINGULAR_VALUE),
                label=f"{name}: effective rank {metrics.effective_rank(singular_values.diag()):.0f}",
                color=color,
            )
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    return chart


def _create_similarity_chart(positive_pairs: Tensor) -> Chart:
    similarities = metrics.nearest_similarities(*positive_pairs)
    negative_similarities = similarities["negatives"]
    chart = Chart("Positive and nearest negatives", "A wider margin means that images are better separated.")
    with chart.create_axes("positive, then negatives by rank", "mean cosine similarity") as axes:
        axes.bar(["+"], [similarities["positive"]])
        ranks = [str(rank) for rank in range(1, len(negative_similarities) + 1)]
        axes.bar(ranks, negative_similarities, color=REFERENCE_COLOR)
    return chart


def _create_penalty_chart(positive_pairs: Tensor, run_temperature: float) -> Chart:
    chart = Chart(
        "Gradient by negative",
        "A low temperature τ concentrates the gradient on the nearest negatives. A high one spreads it evenly.",
    )
    with chart.create_axes("number of nearest negatives", "fraction of the gradient") as axes:

        def plot_temperature(temperature: float, label: str, line_width: int) -> None:
            penalties = metrics.relative_penalty(*positive_pairs, temperature=temperature).sort(descending=True).values
            axes.semilogx(range(1, penalties.shape[1] + 1), penalties.mean(0).cumsum(0), label=label, lw=line_width)

        plot_temperature(run_temperature, f"τ = {run_temperature:g} (this run)", line_width=3)
        for temperature in COMPARED_TEMPERATURES:
            if not math.isclose(temperature, run_temperature):
                plot_temperature(temperature, f"τ = {temperature:g}", line_width=1)
        axes.xaxis.set_major_formatter("{x:g}")
    return chart


def _create_neighbor_grid_url(decoded: DecodedDataset, embeddings: Tensor) -> str:
    """Show each of the first images, followed by its nearest neighbors by cosine similarity."""
    normalized = normalize_rows(embeddings)
    _, neighbor_indices = find_nearest_neighbors(normalized[:NEIGHBOR_GRID_ROWS], normalized, NEIGHBORS_PER_ROW + 1)
    rows = []
    for query_index, candidate_indices in enumerate(neighbor_indices.tolist()):
        other_indices = [index for index in candidate_indices if index != query_index][:NEIGHBORS_PER_ROW]
        rows.append(list(decoded[np.array([query_index, *other_indices])]))
    return encode_data_url(create_image_grid(rows, NEIGHBOR_CELL_SIZE, has_header_column=True))


def _create_tsne_map_url(decoded: DecodedDataset, embeddings: Tensor) -> str:
    """Show the first images at the positions of their centered embeddings in a t-SNE layout."""
    image_count = min(len(embeddings), MAP_ROWS * MAP_COLUMNS)
    layout = compute_tsne_layout(normalize_rows(embeddings[:image_count] - embeddings.mean(0)), MAP_COLUMNS)
    rows: list[list[Array | None]] = [[None] * layout.column_count for _ in range(layout.row_count)]
    for cell_index, pixels in zip(layout.cell_indices.tolist(), decoded[np.arange(image_count)], strict=True):
        row_index, column_index = divmod(cell_index, layout.column_count)
        rows[row_index][column_index] = pixels
    return encode_data_url(create_image_grid(rows, MAP_CELL_SIZE))
