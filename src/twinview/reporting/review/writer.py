"""Writes a review page as one HTML file that needs no server. templates/review/page_data.js describes its data."""

import base64
import json
import re
import shlex
from importlib.resources import files

import xxhash

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.class_names import INTEGER_PATTERN, get_name_rules
from twinview.data.label_format import NO_TAGS, TAG_SEPARATOR
from twinview.data.review_status import EXCLUDED, UNSURE
from twinview.models.encoder import Encoder
from twinview.reporting.html import write_html
from twinview.reporting.review.images import create_page_images
from twinview.reporting.review.manifest_table import list_cluster_cells, serialize_fixed_cells
from twinview.reporting.review.model import ReviewPage, Section
from twinview.reporting.review.warning_log import get_recorded_warnings
from twinview.utils.csv_io import FORMULA_PATTERN
from twinview.utils.logging import logger
from twinview.utils.output_file import OutputFile

MAX_LISTED_SKIPPED_COUNT = 100
DOWNLOAD_DIRECTORY = "~/Downloads/"  # The default of every common browser.


def write_review_page(output: OutputFile, page: ReviewPage, model: Encoder) -> None:
    """Write a page, with the warnings that the command has logged.

    Args:
        output: The HTML file to write.
        page: What to show.
        model: The command's model, whose preprocessing the thumbnails follow.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    manifest = page.manifest
    if manifest.source.is_in_memory:
        logger.warning(
            f"The images of {manifest.source.name} are in memory, so the manifest that {output.path} saves identifies "
            "them by index, and no command can read it."
        )
    shown_rows = sorted({item.row for section in page.sections for item in section.items})
    # The stored edits refer to rows and sections by index, so they apply only to a page with identical content.
    content = {
        **_serialize_manifest(manifest),
        "sections": list(map(_serialize_section, page.sections)),
        "images": create_page_images(manifest, shown_rows, model),
    }
    page_data = {
        **content,
        "storageKey": "twinview-" + xxhash.xxh3_64_hexdigest(json.dumps(content).encode()),
        "filenameStem": "labels-" + re.sub(r"[^\w-]", "_", output.path.stem),
        "nextCommand": _format_next_command(page.next_command, model),
    }
    write_html(
        "review/page.html",
        output,
        title=page.title,
        page=page,
        task=page_data["task"],
        warnings=get_recorded_warnings(),
        max_skipped_count=MAX_LISTED_SKIPPED_COUNT,
        has_images=bool(shown_rows),
        has_training_labels=any(row.label is not None and not row.is_held_out for row in manifest.rows),
        page_data=page_data,
        import_map={"imports": _encode_modules()},
    )


def _serialize_manifest(manifest: ReviewManifest) -> dict[str, object]:
    task = manifest.task or "single-label"
    return {
        "task": task,
        "classes": manifest.classes,
        "labels": [row.label for row in manifest.rows],
        "statuses": [row.status or "" for row in manifest.rows],
        "clusters": list_cluster_cells(manifest),
        "heldOutSplits": [row.split if row.is_held_out else "" for row in manifest.rows],
        "csv": serialize_fixed_cells(manifest),
        "format": {
            "noTags": NO_TAGS,
            "tagSeparator": TAG_SEPARATOR,
            "statuses": {"unsure": UNSURE, "excluded": EXCLUDED},
            "formulaPattern": FORMULA_PATTERN.pattern,
            "integerPattern": INTEGER_PATTERN.pattern,
            "nameRules": get_name_rules(task),
        },
    }


def _serialize_section(section: Section) -> dict[str, object]:
    items = [
        {
            "row": item.row,
            "caption": item.caption,
            "suggestedLabel": item.suggested_label,
            "suggestsExclusion": item.suggests_exclusion,
            "overlayUrl": item.overlay_url,
            "detailUrl": item.detail_url,
        }
        for item in section.items
    ]
    return {"items": items, "itemsPerGroup": section.items_per_group, "clusterRows": section.cluster_rows}


def _format_next_command(command: str, model: Encoder) -> tuple[str, str]:
    """Return the text before and after the name of the saved file."""
    model_name = shlex.quote(model.name)
    if command == "evaluate":
        return f"twinview evaluate {model_name} {DOWNLOAD_DIRECTORY}", ""
    if model.classes:  # An update starts from the classifier's encoder, whose name the classifier does not store.
        return f"twinview finetune ENCODER {DOWNLOAD_DIRECTORY}", f" --out {model_name}"
    return f"twinview finetune {model_name} {DOWNLOAD_DIRECTORY}", " --out runs/classifier"


def _encode_modules() -> dict[str, str]:
    """Map the specifier of each JavaScript module to a data URL, which embeds the modules without a bundler."""
    directory = files("twinview.reporting") / "templates" / "review"
    return {
        f"review/{file.name}": "data:text/javascript;base64," + base64.b64encode(file.read_bytes()).decode()
        for file in directory.iterdir()
        if file.name.endswith(".js")
    }
