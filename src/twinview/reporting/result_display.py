"""The HTML that a notebook shows for a command's result: its entries, and its first rows with thumbnails."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.preprocessing import Preprocessing
from twinview.data.statistics import compute_dataset_statistics
from twinview.errors import TwinviewError
from twinview.reporting.result_tables import PER_IMAGE_COLUMNS, find_main_table
from twinview.reporting.thumbnails import create_thumbnail, encode_data_url
from twinview.utils.csv_io import escape_non_utf8
from twinview.utils.short_repr import format_short_value

# These limits keep the display within one screen, and the notebook file small.
MAX_ROW_COUNT = 8
MAX_COLUMN_COUNT = 12
THUMBNAIL_SIZE = 64
PER_IMAGE_KEYS = {"paths", "probabilities", "embeddings", *PER_IMAGE_COLUMNS}
# The two classes keep MathJax from reading a name with dollar signs as a formula.
TEMPLATE = """\
<div class="tex2jax_ignore mathjax_ignore">
<p><b>{{ command }}</b></p>
<table>
{% for key, text in entries %}
<tr><th>{{ key }}</th><td style="text-align: left">{{ text }}</td></tr>
{% endfor %}
</table>
{% if rows %}
<table>
<tr><th></th>{% for name in header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for url, cells in rows %}
<tr><td>{% if url %}<img src="{{ url }}" alt="">{% endif %}</td>
{% for text in cells %}<td>{{ text }}</td>{% endfor %}</tr>
{% endfor %}
</table>
<p>{{ rows | length }} of {{ "{:,}".format(row_count) }} rows. <code>to_pandas()</code> returns the whole table.</p>
{% endif %}
</div>
"""


def render_result(command: str, result: Mapping[str, Any], images: ImageDataset | None) -> str:
    """Render a result as an HTML fragment without scripts. File and class names are escaped.

    Args:
        command: The name of the command.
        result: Its result.
        images: The dataset that its paths refer to. If None, there are no thumbnails.

    Returns:
        The fragment.
    """
    table = find_main_table(command, result) or {}
    columns = {name: cells[:MAX_ROW_COUNT] for name, cells in list(table.items())[:MAX_COLUMN_COUNT]}
    rows = [list(map(_format_cell, row)) for row in zip(*columns.values(), strict=True)]
    urls = [""] * len(rows)
    if images is not None and rows and "path" in columns:
        urls = _create_thumbnail_urls(images, columns["path"])
    hidden_keys = PER_IMAGE_KEYS if "paths" in result else set()
    template: jinja2.Template = jinja2.Template(TEMPLATE, autoescape=True, trim_blocks=True)
    return template.render(
        command=command,
        entries=[(key, _format_cell(value)) for key, value in result.items() if key not in hidden_keys],
        header=list(columns),
        rows=list(zip(urls, rows, strict=True)),
        row_count=len(next(iter(table.values()), ())),
    )


def _format_cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    return escape_non_utf8(value) if isinstance(value, str) else format_short_value(value)


def _create_thumbnail_urls(images: ImageDataset, paths: Sequence[str]) -> list[str]:
    """Create a data URL for each path, or an empty string for one that is no longer readable."""
    shown_paths = set(paths)
    subset = images.select_subset(index for index, path in enumerate(images.paths) if path in shown_paths)
    try:
        num_channels = compute_dataset_statistics(subset).num_channels
    except TwinviewError:  # The files were moved or deleted after the command ran.
        return [""] * len(paths)
    preprocessing = Preprocessing(THUMBNAIL_SIZE, THUMBNAIL_SIZE, num_channels)
    decoded = load_decoded_dataset(subset, preprocessing, use_cache=False, ignore_errors=True)
    indices = np.arange(len(decoded))
    url_by_path = {}
    for path, pixels, ratio in zip(
        decoded.images.paths, decoded[indices], decoded.get_aspect_ratios(indices), strict=True
    ):
        width, height = (max(1, round(THUMBNAIL_SIZE * min(1, scale))) for scale in (ratio, 1 / ratio))
        url_by_path[path] = encode_data_url(create_thumbnail(pixels, width, height))
    return [url_by_path.get(path, "") for path in paths]
