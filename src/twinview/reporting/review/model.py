"""What a review page shows. A row is an index into the rows of the page's manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.review_status import EXCLUDED
from twinview.reporting.charts import Chart

# A page embeds its images, so a section that lists many shows only this many.
MAX_SECTION_ITEM_COUNT = 5000


class Item(NamedTuple):
    """One image in a section. An image may be in several sections.

    Attributes:
        row: The image's row.
        caption: Why it is shown.
        suggested_label: The label that accepting the suggestion assigns.
        suggests_exclusion: Whether accepting the suggestion excludes the image.
        overlay_url: The data URL of the image with its heat map, which is shown beside it.
        detail_url: The data URL of an enlarged region, which is shown in place of the thumbnail.
    """

    row: int
    caption: str = ""
    suggested_label: str | None = None
    suggests_exclusion: bool = False
    overlay_url: str = ""
    detail_url: str = ""


@dataclass(frozen=True)
class Section:
    """A grid of images under a heading.

    Attributes:
        heading: What the images have in common.
        description: How to read and review them.
        items: The images to show.
        omitted_count: The number of further groups of items that belong to the section.
        items_per_group: The number of consecutive items that stay side by side, such as a copy and its original.
        cluster_rows: If the section is a cluster, the rows that naming it labels.
    """

    heading: str
    description: str
    items: Sequence[Item]
    omitted_count: int = 0
    items_per_group: int = 1
    cluster_rows: Sequence[int] = ()

    @classmethod
    def from_items(cls, heading: str, description: str, items: Sequence[Item], items_per_group: int = 1) -> Section:
        """Create a section that shows at most `MAX_SECTION_ITEM_COUNT` items.

        Args:
            heading: What the images have in common.
            description: How to read and review them.
            items: All items, with the most important first.
            items_per_group: The number of consecutive items that stay side by side.

        Returns:
            The section.
        """
        shown_items = items[:MAX_SECTION_ITEM_COUNT]
        omitted_count = (len(items) - len(shown_items)) // items_per_group
        return cls(heading, description, shown_items, omitted_count, items_per_group)

    @property
    def image_count(self) -> int:
        """The number of images that the heading applies to. A group counts as one."""
        return len(self.items) // self.items_per_group + self.omitted_count


class MapCell(NamedTuple):
    """One thumbnail of the embedding map, which selects the item at `position` of a section."""

    section_index: int
    position: int
    grid_row: int
    grid_column: int


class Table(NamedTuple):
    """A table of formatted cells, with the text that the page shows around it."""

    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Summary:
    """The part of a page above its images.

    Attributes:
        paragraphs: What to do on the page, and what its scores mean.
        skipped: The reason for each file that could not be used, by path.
        verdict: The command's conclusion, if it has one.
        is_fault: Whether the verdict reports a problem.
        charts: Plots of the result.
        tables: Tables of the result.
    """

    paragraphs: Sequence[str]
    skipped: Mapping[str, str] = field(default_factory=dict)
    verdict: str = ""
    is_fault: bool = False
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class ReviewPage:
    """A page on which the user inspects and labels images, and saves a manifest.

    Attributes:
        title: The heading of the page.
        manifest: The rows that it saves.
        summary: The text, charts and tables.
        sections: The images. Clusters come first.
        map_cells: The embedding map, if there is one.
        next_command: The command that the saved manifest is meant for.
    """

    title: str
    manifest: ReviewManifest
    summary: Summary
    sections: Sequence[Section]
    map_cells: Sequence[MapCell] = ()
    next_command: Literal["finetune", "evaluate"] = "finetune"

    @property
    def has_suggestions(self) -> bool:
        """Whether any item suggests a label or an exclusion."""
        items = (item for section in self.sections for item in section.items)
        return any(item.suggests_exclusion or item.suggested_label is not None for item in items)


def create_optional_section(heading: str, description: str, rows: Sequence[int]) -> list[Section]:
    """Create a section of plain images, unless it would be empty.

    Args:
        heading: What the images have in common.
        description: How to read and review them.
        rows: The images.

    Returns:
        One section or none.
    """
    return [Section.from_items(heading, description, [Item(row) for row in rows])] if rows else []


def create_excluded_section(manifest: ReviewManifest) -> list[Section]:
    """Create the section that every page ends with, so that an exclusion can be reverted.

    Args:
        manifest: The page's manifest.

    Returns:
        One section, or none if no earlier review excluded an image.
    """
    return create_optional_section(
        "Excluded earlier",
        "These images are not trained on or scored. To include one again, select it and press X.",
        [index for index, row in enumerate(manifest.rows) if row.status == EXCLUDED],
    )
