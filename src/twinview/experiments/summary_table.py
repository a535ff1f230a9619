"""Aggregate a study's runs over seeds, and format them as a table."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from twinview.experiments.definitions import ResultRow, format_arm_name

# The metrics of the table, in column order.
METRIC_TITLES = {
    "top1": "top-1 (%)",
    "knn_top1": "kNN (%)",
    "top1_z": "top-1 of z (%)",
    "reads_h": "transform from h (%)",
    "reads_z": "transform from z (%)",
    "uniformity": "uniformity",
    "tolerance": "tolerance",
    "alignment": "alignment",
    "effective_rank": "effective rank",
    "positive_top1": "positive top-1 (%)",
    "seconds": "seconds",
    "million_views": "views seen (M)",
}
COLUMN_TITLES = {
    "method": "method",
    "top1": METRIC_TITLES["top1"],
    "interval": "95% interval",
    **METRIC_TITLES,
    "verdict": "health",
}
# These metrics are of order 1, so they need a second decimal.
TWO_DECIMAL_METRICS = ("uniformity", "tolerance", "alignment", "million_views")
VIEWS_PER_UNIT = 1e6  # The unit of "million_views".
SEED_INDEPENDENT_KEYS = ("series", "value", "steps", "scored_on", "read_on")


def get_arm_name(row: ResultRow) -> str:
    """Get the name of a row's arm.

    Args:
        row: The row of a run or of an arm.

    Returns:
        The name, such as "hard 0.3".
    """
    return format_arm_name(row["series"], row["value"])


def aggregate_seeds(run_rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Aggregate the runs of each arm.

    Args:
        run_rows: One row per arm and seed.

    Returns:
        One row per arm, with the mean of each metric. With several seeds, `spread` holds the standard deviations.
    """
    runs_by_arm = defaultdict(list)
    for run_row in run_rows:
        runs_by_arm[get_arm_name(run_row)].append(run_row)
    arm_rows = []
    for runs in runs_by_arm.values():
        row = {key: runs[0].get(key) for key in SEED_INDEPENDENT_KEYS}
        if "settings" in runs[0]:
            row["settings"] = runs[0]["settings"]
        row["seeds"] = len(runs)
        row["hits"] = [run["hits"] for run in runs]
        values_by_metric = {metric: [run[metric] for run in runs] for metric in METRIC_TITLES if metric in runs[0]}
        row |= {metric: fmean(values) for metric, values in values_by_metric.items()}
        row["spread"] = {metric: stdev(values) for metric, values in values_by_metric.items() if len(values) > 1}
        arm_rows.append(row)
    return arm_rows


def format_table_cells(arm_rows: Sequence[ResultRow], name_title: str = "arm") -> list[list[str]]:
    """Format the columns that any arm has.

    Args:
        arm_rows: One row per arm.
        name_title: The heading of the first column.

    Returns:
        The header, then the cells of each arm.
    """
    keys = [key for key in COLUMN_TITLES if any(key in row for row in arm_rows)]
    header = [name_title, *(COLUMN_TITLES[key] for key in keys)]
    return [header, *([get_arm_name(row), *(_format_cell(row, key) for key in keys)] for row in arm_rows)]


def _format_cell(row: ResultRow, key: str) -> str:
    if key == "interval" and key in row:
        return "{:.1f} to {:.1f}".format(*row[key])
    if key not in row or key not in METRIC_TITLES:
        return str(row.get(key, ""))
    decimals = 2 if key in TWO_DECIMAL_METRICS else 1
    cell = f"{row[key]:.{decimals}f}"
    if key in row.get("spread", ()):
        cell += f" ±{row['spread'][key]:.{decimals}f}"
    return cell
