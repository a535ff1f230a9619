"""The page of `audit`: one section for each type of issue, with a suggested correction where there is one."""

from collections.abc import Sequence
from typing import NamedTuple

from twinview.curation.issues import Issue, IssueKind
from twinview.curation.review_manifest import ReviewManifest
from twinview.data.image_dataset import ImageDataset
from twinview.feature_cache import CachedFeatures
from twinview.reporting.review.model import Item, ReviewPage, Section, Summary, create_excluded_section
from twinview.reporting.review.writer import write_review_page
from twinview.utils.output_file import OutputFile
from twinview.utils.text import format_count


class _SectionType(NamedTuple):
    heading: str
    description: str
    items_per_issue: int = 1


SECTION_TYPES: dict[IssueKind, _SectionType] = {
    "leak": _SectionType(
        "Leakage between splits",
        "Each held-out image is shown to the left of its duplicate. These images inflate test scores, and score 1.",
        items_per_issue=2,
    ),
    "label": _SectionType(
        "Possible label errors",
        "A model trained on the other labels predicts another label. The score rises with its disagreement.",
    ),
    "outlier": _SectionType(
        "Outliers",
        "These images are the farthest from their neighbors, and the score rises with the distance. They may be "
        "out-of-distribution, corrupt, or only rare.",
    ),
    "duplicate": _SectionType(
        "Duplicates",
        "Each copy is shown to the left of the largest of its duplicates. It scores 1 if their labels differ, and "
        "otherwise 0.5.",
        items_per_issue=2,
    ),
}


def write_audit_page(
    output: OutputFile, dataset: ImageDataset, features: CachedFeatures, issues: Sequence[Issue]
) -> None:
    """Write a page on which the user corrects labels and excludes images.

    Args:
        output: The HTML file to write.
        dataset: All images, including unreadable ones.
        features: The features that the issues' indices refer to.
        issues: The issues, in descending order of score.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    manifest = ReviewManifest.from_dataset(dataset, features.model, features.decoded)
    rows = manifest.find_rows(features.images)
    sections = []
    for kind, (heading, description, items_per_issue) in SECTION_TYPES.items():
        items = [item for issue in issues if issue.kind == kind for item in _create_items(issue, rows)]
        sections.append(Section.from_items(heading, description, items, items_per_issue))
    introduction = (
        f"Found {format_count(len(issues), 'issue')} among {format_count(len(features), 'image')}. Each has a score "
        "from 0 to 1, and the most severe come first. Accept a suggestion, or label or exclude an image yourself. "
        "No input file is modified: the saved manifest lists every image, with your corrections."
    )
    summary = Summary([introduction], features.decoded.skipped)
    page = ReviewPage(f"Audit of {dataset.name}", manifest, summary, [*sections, *create_excluded_section(manifest)])
    write_review_page(output, page, features.model)


def _create_items(issue: Issue, rows: Sequence[int]) -> list[Item]:
    """Create the item of an issue's image, followed by that of its original if it is a copy."""
    row = rows[issue.image_index]
    caption = f"Score {issue.score:.2f} · {issue.detail}"
    if issue.original_index is None:
        return [Item(row, caption, issue.suggested_label)]
    return [Item(row, caption, suggests_exclusion=True), Item(rows[issue.original_index], "The original")]
