"""The page of `pick`: the images to label, and the labels of earlier rounds."""

from twinview.config.types import TaskName
from twinview.curation.clustering import compute_leaf_order
from twinview.curation.labeling_round import LabelingRound
from twinview.data.review_status import UNSURE
from twinview.reporting.review.model import (
    Item,
    ReviewPage,
    Section,
    Summary,
    create_excluded_section,
    create_optional_section,
)
from twinview.reporting.review.writer import write_review_page
from twinview.utils.output_file import OutputFile

INSTRUCTIONS_BY_TASK: dict[TaskName, str] = {
    "single-label": "Add your classes, then press a class's key to label the selected image.",
    "multi-label": (
        "Add your tags. A tag's key toggles it on the selected image, and Enter selects the next image. "
        "Press O for an image that has no tag: one without any label is not trained on."
    ),
    "regression": "Type the value of the selected image, and press Enter.",
}
SELECTION_INSTRUCTIONS = "The arrow keys move the selection, and Shift or Ctrl extends it."


def write_pick_page(output: OutputFile, labeling_round: LabelingRound) -> None:
    """Write a page for labeling the selected images and for correcting earlier labels.

    Args:
        output: The HTML file to write.
        labeling_round: The selected images and the manifest.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    manifest = labeling_round.manifest
    selected = labeling_round.selected
    selected_rows = manifest.find_rows(selected.images.select_subset(compute_leaf_order(selected.to_tensor())))
    # An image with the wrong label stands out among the others of that label.
    labeled_rows = sorted(
        (index for index, row in enumerate(manifest.rows) if row.label is not None and not row.status),
        key=lambda index: _get_sort_key(str(manifest.rows[index].label), manifest.task),
    )
    sections = [
        Section("To label", "Similar images are adjacent.", [Item(row) for row in selected_rows]),
        *create_optional_section(
            "Earlier labels",
            "The saved manifest includes these. To correct one, select it and label it again.",
            [index for index in labeled_rows if not manifest.rows[index].is_held_out],
        ),
        *create_optional_section(
            "Marked as unsure earlier",
            "These images count as unlabeled until you label them.",
            [index for index, row in enumerate(manifest.rows) if row.status == UNSURE],
        ),
        *create_optional_section(
            "Held out",
            "These images keep their split, so they are scored and not trained on.",
            [index for index in labeled_rows if manifest.rows[index].is_held_out],
        ),
        *create_excluded_section(manifest),
    ]
    instructions = INSTRUCTIONS_BY_TASK[manifest.task or "single-label"]
    summary = Summary([f"{instructions} {SELECTION_INSTRUCTIONS}"], selected.decoded.skipped)
    write_review_page(output, ReviewPage(f"Label {manifest.source.name}", manifest, summary, sections), selected.model)


def _get_sort_key(label: str, task: TaskName | None) -> tuple[float, str]:
    return float(label) if task == "regression" else 0, label
