"""Format the results of the commands that select, group and check images."""

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from twinview.utils.text import format_count

if TYPE_CHECKING:
    from twinview.commands.anomalies import AnomaliesResult
    from twinview.commands.audit import AuditResult
    from twinview.commands.cluster import ClusterResult
    from twinview.commands.duplicates import DuplicatesResult
    from twinview.commands.pick import PickResult
    from twinview.commands.search import SearchResult

# Only the most severe findings are printed. The output file has all of them.
MAX_LISTED_FINDING_COUNT = 10
# Each save downloads a file with a new name, which only the page can show.
NEXT_STEP_AFTER_REVIEW = "Next: twinview finetune ENCODER SAVED_MANIFEST --out runs/classifier"


def format_pick_result(result: PickResult) -> Iterator[str]:
    """Format the result of `pick`.

    Args:
        result: The return value of `twinview.pick`.

    Yields:
        The output path and how to label the images in it.
    """
    output_path = result["out"] or ""
    summary = f"Wrote {format_count(len(result['paths']), 'selected image')} to {output_path}."
    if output_path.lower().endswith(".html"):
        yield f"{summary} Open it in a browser, label the images, and save the manifest."
        yield NEXT_STEP_AFTER_REVIEW
    elif output_path.lower().endswith(".json"):
        yield f"{summary} Label them in Label Studio, and export the project as JSON."
        yield NEXT_STEP_AFTER_REVIEW
    else:
        yield f"{summary} Fill in its label column."
        yield f"Next: twinview finetune ENCODER {shlex.quote(output_path)} --out runs/classifier"


def format_anomalies_result(result: AnomaliesResult) -> Iterator[str]:
    """Format the result of `anomalies`.

    Args:
        result: The return value of `twinview.anomalies`.

    Yields:
        The highest scores above the threshold, the number of anomalous images and the output paths.
    """
    for image in result["highest"]:
        if image["is_anomalous"]:
            yield f"{image['anomaly_score']:6.2f}  {image['path']}"
    yield (
        f"Anomalous: {result['anomalous_images']:,} of {format_count(result['images'], 'image')} "
        f"({result['anomalous_images'] / result['images']:.1%}). About {100 * result['false_positive_rate']:g}% of "
        f"normal images are expected to exceed the threshold of {result['threshold']:.2f}."
    )
    if result["heatmaps"]:
        yield f"Wrote {result['out']}, and a heat map of each image in {result['heatmaps']}."
    else:
        yield f"Wrote {result['out']}."
    if result["detector_source"] == "data":
        yield "The anomaly model was fitted on DATA and is not saved. To keep one, run twinview adapt --patches."
    if result["out"].lower().endswith(".html"):
        yield "Next, to train a classifier: twinview pick MODEL DATA --count 40 --out sheet.html"
    else:
        yield "Next, to see the heat maps: twinview anomalies MODEL DATA --out anomalies.html"


def format_cluster_result(result: ClusterResult) -> Iterator[str]:
    """Format the result of `cluster`.

    Args:
        result: The return value of `twinview.cluster`.

    Yields:
        The number of clusters, the range of their sizes and the output path.
    """
    sizes = result["sizes"]
    yield f"Wrote {format_count(len(sizes), 'cluster')} of {sizes[-1]:,} to {sizes[0]:,} images to {result['out']}."
    if result["out"].lower().endswith(".html"):
        yield "Open it in a browser, name the clusters, and save the manifest."
        yield NEXT_STEP_AFTER_REVIEW
    else:
        yield "Next, to see and name them: twinview cluster MODEL DATA --out clusters.html"


def format_audit_result(result: AuditResult) -> Iterator[str]:
    """Format the result of `audit`.

    Args:
        result: The return value of `twinview.audit`.

    Yields:
        The most severe findings, then the count of each type.
    """
    for finding in result["findings"][:MAX_LISTED_FINDING_COUNT]:
        yield f"{finding['score']:.2f}  {finding['finding']:9}  {finding['path']}: {finding['detail']}"
    count_by_type = Counter(finding["finding"] for finding in result["findings"])
    counts = ", ".join(f"{finding_type} {count:,}" for finding_type, count in count_by_type.items())
    yield f"Findings among {format_count(result['images'], 'image')}: {counts or 'none'}. Wrote {result['out']}"
    if (result["out"] or "").lower().endswith(".html"):
        yield "Open it in a browser, correct labels or exclude images, and save the manifest."
        yield NEXT_STEP_AFTER_REVIEW
    else:
        yield "Next, to see and correct them: twinview audit MODEL DATA --out audit.html"


def format_search_result(result: SearchResult) -> Iterator[str]:
    """Format the result of `search`.

    Args:
        result: The return value of `twinview.search`.

    Yields:
        The similarity and path of each match, under its query if there are several.
    """
    for query_result in result["results"]:
        if len(result["results"]) > 1:
            yield f"{query_result['query']}:"
        for match in query_result["matches"]:
            yield f"{match['similarity']:.4f}  {match['path']}"
    yield "Next: twinview cluster MODEL DATA --out clusters.html"


def format_duplicates_result(result: DuplicatesResult) -> Iterator[str]:
    """Format the result of `duplicates`.

    Args:
        result: The return value of `twinview.duplicates`.

    Yields:
        The paths of each group, with an empty line between groups.
    """
    for paths in result["groups"]:
        yield from paths
        yield ""
    groups = format_count(len(result["groups"]), "group")
    yield f"{groups} of duplicates among {format_count(result['images'], 'image')}."
    yield "Next: twinview audit MODEL DATA --out audit.html"
