"""The charts of a study."""

from collections.abc import Sequence

import numpy as np

from twinview.experiments.definitions import TRANSFORM_SETTINGS, Experiment, ResultRow
from twinview.experiments.summary_table import METRIC_TITLES, get_arm_name
from twinview.reporting.charts import Chart


def create_charts(experiment: Experiment, arm_rows: Sequence[ResultRow]) -> dict[str, Chart]:
    """Plot each of an experiment's metrics: as a matrix for pairs of transforms, lines for numeric arms, or bars.

    Args:
        experiment: The experiment.
        arm_rows: One row per arm.

    Returns:
        The charts, by the stem of their file name.
    """
    pair_rows = [row for row in arm_rows if row["series"] in TRANSFORM_SETTINGS]
    numeric_rows = [row for row in arm_rows if not isinstance(row["value"], str)]
    categorical_rows = [row for row in arm_rows if row not in pair_rows and row not in numeric_rows]
    # Without labels, uniformity replaces the metrics that need them.
    metrics = dict.fromkeys(metric if metric in arm_rows[0] else "uniformity" for metric in experiment.plotted_metrics)
    charts = {}
    for metric in metrics:
        if pair_rows:
            charts[f"{metric}-pairs"] = _create_pair_matrix(pair_rows, metric)
        if numeric_rows:
            charts[metric] = _create_line_chart(numeric_rows, metric, experiment.axis_label or "")
        if categorical_rows:
            charts[f"{metric}-bars"] = _create_bar_chart(categorical_rows, metric)
    return charts


def create_tradeoff_chart(rows: Sequence[ResultRow]) -> Chart:
    """Plot Wang & Liu's trade-off between uniformity and tolerance.

    Args:
        rows: One row per arm or run. Those without both metrics are left out.

    Returns:
        A scatter plot with the rows' names.
    """
    caption = "Uniform embeddings keep images apart, and tolerant ones keep a class together. Both are measured on z."
    chart = Chart("Tolerance by uniformity", caption)
    with chart.create_axes("uniformity", "tolerance") as axes:
        for row in rows:
            color = axes.plot(row.get("uniformity", np.nan), row.get("tolerance", np.nan), "o")[0].get_color()
            if "tolerance" in row:
                position = (row["uniformity"], row["tolerance"])
                axes.annotate(get_arm_name(row), position, (0, 5), textcoords="offset points", ha="center", color=color)
        axes.margins(0.15)
    return chart


def _create_line_chart(rows: Sequence[ResultRow], metric: str, axis_label: str) -> Chart:
    chart = Chart(f"{METRIC_TITLES[metric]} by {axis_label}")
    with chart.create_axes(axis_label, METRIC_TITLES[metric]) as axes:
        for series in dict.fromkeys(row["series"] for row in rows):
            series_rows = [row for row in rows if row["series"] == series and metric in row]
            if series_rows:
                values = [row["value"] for row in series_rows]
                axes.semilogx(values, [row[metric] for row in series_rows], marker="o", label=series)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xticks(sorted({row["value"] for row in rows}))
        axes.minorticks_off()
    return chart


def _create_bar_chart(rows: Sequence[ResultRow], metric: str) -> Chart:
    chart = Chart(METRIC_TITLES[metric])
    with chart.create_axes(METRIC_TITLES[metric], "", left_margin=0.45) as axes:
        bars = axes.barh([get_arm_name(row) for row in rows], [row[metric] for row in rows])
        axes.bar_label(bars, fmt="{:.3g}")
        axes.invert_yaxis()
        axes.margins(x=0.15)
    return chart


def _create_pair_matrix(rows: Sequence[ResultRow], metric: str) -> Chart:
    transform_names = list(TRANSFORM_SETTINGS)
    scores = np.full((len(transform_names), len(transform_names)), np.nan)
    for row in rows:
        scores[transform_names.index(row["series"]), transform_names.index(row["value"])] = row[metric]
    caption = "The row's transform is applied first. The diagonal holds single transforms."
    chart = Chart(f"{METRIC_TITLES[metric]} by pair", caption)
    with chart.create_axes("", "", size_inches=(4.8, 3.6)) as axes:
        axes.imshow(scores, cmap="Blues", aspect="auto", alpha=0.6)
        axes.set_xticks(range(len(transform_names)), transform_names)
        axes.set_yticks(range(len(transform_names)), transform_names)
        for (row_index, column_index), score in np.ndenumerate(scores):
            if not np.isnan(score):
                axes.text(column_index, row_index, f"{score:.3g}", ha="center", va="center")
    return chart
