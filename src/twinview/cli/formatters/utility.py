"""Format the results of `demo`, `preview`, `convert`, `report` and `cache`."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from twinview.cli.formatters.tables import format_table
from twinview.utils.text import format_count

if TYPE_CHECKING:
    from twinview.commands.cache import CacheResult
    from twinview.commands.convert import ConvertResult
    from twinview.commands.demo import DemoResult
    from twinview.commands.preview import PreviewResult

# These limits keep each line of `preview` short. `--json` has the full lists.
MAX_LISTED_VALUE_COUNT = 12
MAX_LISTED_DUPLICATE_COUNT = 3


def format_demo_result(result: DemoResult) -> Iterator[str]:
    """Format the result of `demo`.

    Args:
        result: The return value of `twinview.demo`.

    Yields:
        The accuracy of the encoder and its baselines, and the files written.
    """
    rows = [["Accuracy in % on held-out digits", "1 label per class", "10 per class", "all labels"]]
    for model in result["models"]:
        few_label_scores = [f"{point['top1']:.1f}" for point in model["few_labels"][:2]]
        rows.append([model["name"], *few_label_scores, f"{model['linear']['top1']:.1f}"])
    yield from format_table(rows)
    yield ""
    views_path, report_path = result["pictures"]
    yield f"The augmented views are in {views_path}, and the training report is {report_path}"
    yield "Next: twinview adapt YOUR_IMAGES --out runs/adapted"


def format_preview_result(result: PreviewResult) -> Iterator[str]:
    """Format the result of `preview`.

    Args:
        result: The return value of `twinview.preview`.

    Yields:
        The statistics of the dataset, and the reasons for the selected settings.
    """
    yield f"Images: {result['images']:,} for training, {len(result['skipped']):,} skipped"
    yield "Sizes: " + ", ".join(f"{name} {width} x {height}" for name, (width, height) in result["sizes"].items())
    yield f"Channels: {_format_counts(result['bands'])}. Bit depths: {_format_counts(result['depths'])}"
    for bit_depth, window in result["windows"].items():
        ranges = (f"{low:.4g} to {high:.4g}" for low, high in zip(window["low"], window["high"], strict=True))
        yield f"Intensity window for {bit_depth}: {', '.join(ranges)}"
    class_counts = _format_counts(result["classes"])
    yield f"Classes: {class_counts}. Unlabeled: {result['unlabeled']:,}. Groups: {result['groups']:,}"
    duplicate_sets = result["exact_duplicates"]
    duplicates_line = f"Exact duplicates: {format_count(len(duplicate_sets), 'set')}"
    if duplicate_sets:
        duplicates_line += f", such as {' = '.join(duplicate_sets[0][:MAX_LISTED_DUPLICATE_COUNT])}"
    yield duplicates_line
    yield from result["reasons"]
    yield f"Wrote {result['out']}: each row is an image followed by its augmented views."
    yield "Next: twinview adapt DATA --out runs/adapted, or from scratch: twinview pretrain DATA --out runs/encoder"


def format_convert_result(result: ConvertResult) -> Iterator[str]:
    """Format the result of `convert`.

    Args:
        result: The return value of `twinview.convert`.

    Yields:
        The counts and the file written.
    """
    counts = f"{format_count(result['images'], 'image')} with {format_count(result['labeled'], 'label')}"
    yield f"Wrote {counts} ({result['task']}) to {result['out']}"


def format_report_result(result: Mapping[str, Any]) -> Iterator[str]:
    """Format the result of `report`.

    Args:
        result: The return value of `twinview.report`: a `ReportResult` or a `ComparisonResult`.

    Yields:
        One line per finding or per compared run, then the path of the page.
    """
    if "runs" in result:
        from twinview.experiments.summary_table import format_table_cells

        yield from format_table(format_table_cells(result["runs"], "run"))
        yield from result["notes"]
    for finding in result.get("findings", ()):
        yield f"{finding['title']}. {finding['evidence']} {finding['advice']}"
    yield f"Wrote {result['out']}"
    yield "Next: twinview evaluate RUN LABELED_IMAGES"


def format_cache_result(result: CacheResult) -> Iterator[str]:
    """Format the result of `cache`.

    Args:
        result: The return value of `twinview.cache`.

    Yields:
        One line per cache entry, then their total size.
    """
    for entry in result["entries"]:
        yield f"{entry['bytes'] / 1e6:10,.1f} MB  {entry['kind']:10}  {entry['source']}"
    total_megabytes = sum(entry["bytes"] for entry in result["entries"]) / 1e6
    if result["cleared"]:
        yield f"{total_megabytes:,.1f} MB cleared from {result['folder']}"
        yield "Next: any command that reads images refills the cache"
    else:
        yield f"{total_megabytes:,.1f} MB in {result['folder']}"
        yield "Next: twinview cache --clear frees that space"


def _format_counts(counts: Mapping[str, int]) -> str:
    """Format the first values with their counts, such as "cat (20), dog (18) and 3 more"."""
    if not counts:
        return "none"
    text = ", ".join(f"{name} ({count:,})" for name, count in islice(counts.items(), MAX_LISTED_VALUE_COUNT))
    if len(counts) > MAX_LISTED_VALUE_COUNT:
        text += f" and {len(counts) - MAX_LISTED_VALUE_COUNT:,} more"
    return text
