"""The page of `anomalies`: the distribution of the scores, and the highest ones with their heat maps."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.models.encoder import Encoder
from twinview.reporting.charts import SERIES_COLORS, Chart
from twinview.reporting.heatmaps import HEATMAP_LEGEND, compute_heatmap_scale, overlay_heatmap, render_heatmap
from twinview.reporting.review.model import Item, ReviewPage, Section, Summary, create_excluded_section
from twinview.reporting.review.writer import write_review_page
from twinview.reporting.thumbnails import create_thumbnail, create_thumbnails, encode_data_url
from twinview.utils.output_file import OutputFile
from twinview.utils.text import format_count
from twinview.utils.typing import Array, FloatArray

# Each heat map may need a pass of the backbone and adds to the page's size, so these two bound both.
MAX_HEATMAP_COUNT = 96
THUMBNAIL_SIZE = 320
# If the model's input is this many times larger than a thumbnail, a small defect may be invisible in the thumbnail.
# The page then shows the region around the map's peak instead.
MIN_DETAIL_MAGNIFICATION = 2
HISTOGRAM_BIN_COUNT = 50

SCORE_EXPLANATION = (
    "A score measures how much the most unusual region of an image differs from the images that the anomaly model was "
    "fitted on. Higher is worse. It is not a probability, and the scores of different models are not comparable.",
    "Unusual does not always mean defective: dust, a change of lighting or a new type of part also score high. A "
    "defect that is frequent among those images scores low.",
)


def write_anomaly_page(
    output: OutputFile,
    dataset: ImageDataset,
    model: Encoder,
    decoded: DecodedDataset,
    scores: FloatArray,
    maps_by_index: Mapping[int, FloatArray],
    false_positive_rate: float,
) -> None:
    """Write a page on which the user inspects and labels the most anomalous images.

    Args:
        output: The HTML file to write.
        dataset: All images, including unreadable ones.
        model: The model that produced the scores.
        decoded: The N readable images, with the model's preprocessing.
        scores: Their anomaly scores, of shape (N,).
        maps_by_index: The anomaly map, of shape (h, w), of each of the highest scores, in descending order of score.
        false_positive_rate: The rate that selects the threshold.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    manifest = ReviewManifest.from_dataset(dataset, model, decoded)
    rows = manifest.find_rows(decoded.images)
    threshold = model.get_anomaly_detector().get_threshold(false_positive_rate)
    anomalous_indices = np.argsort(-scores, kind="stable")[: int((scores > threshold).sum())].tolist()

    def create_item(index: int, overlay_url: str = "", detail_url: str = "") -> Item:
        caption = f"{scores[index]:.2f} · {'anomalous' if scores[index] > threshold else 'below the threshold'}"
        return Item(rows[index], caption, overlay_url=overlay_url, detail_url=detail_url)

    shows_details = max(decoded.preprocessing.shape[:2]) >= MIN_DETAIL_MAGNIFICATION * THUMBNAIL_SIZE
    description = HEATMAP_LEGEND
    if shows_details:
        description += " Beside each heat map is the region around its peak, enlarged."
    if len(scores) > len(maps_by_index):
        description += " Write a .csv file to list the scores of all images."
    view_urls = _create_view_urls(model, decoded, maps_by_index, shows_details)
    sections = [
        Section("Highest scores", description, [create_item(index, *urls) for index, urls in view_urls.items()])
    ]
    if other_items := [create_item(index) for index in anomalous_indices if index not in maps_by_index]:
        sections.append(Section.from_items("Other anomalous images", "These have no heat map here.", other_items))

    anomalous_count = len(anomalous_indices)
    summary = Summary(
        [*SCORE_EXPLANATION, f"Scored with {model.name}. No input file was modified."],
        decoded.skipped,
        verdict=(
            f"Anomalous: {anomalous_count:,} of {format_count(len(scores), 'image')} "
            f"({anomalous_count / len(scores):.1%}). About {100 * false_positive_rate:g}% of normal images are "
            f"expected to exceed the threshold of {threshold:.2f}."
        ),
        is_fault=anomalous_count > 0,
        charts=[_plot_scores(scores, threshold)],
    )
    sections += create_excluded_section(manifest)
    write_review_page(output, ReviewPage(f"Anomalies in {dataset.name}", manifest, summary, sections), model)


def _create_view_urls(
    model: Encoder, decoded: DecodedDataset, maps_by_index: Mapping[int, FloatArray], shows_details: bool
) -> dict[int, tuple[str, str]]:
    """Create the overlay and the detail of each image that is still readable."""
    scale = compute_heatmap_scale(model)
    thumbnails = create_thumbnails(decoded.images.select_subset(maps_by_index), model, THUMBNAIL_SIZE)
    view_urls = {}
    for (index, anomaly_map), thumbnail in zip(maps_by_index.items(), thumbnails, strict=True):
        if thumbnail is None:
            continue
        overlay = overlay_heatmap(thumbnail, render_heatmap(anomaly_map, scale, thumbnail.size))
        detail_url = ""
        if shows_details:
            detail_url = encode_data_url(_crop_around_peak(decoded[np.array([index])][0], anomaly_map))
        view_urls[index] = (encode_data_url(overlay), detail_url)
    return view_urls


def _crop_around_peak(pixels: Array, anomaly_map: FloatArray) -> Image.Image:
    """Crop the thumbnail-sized region of `pixels` (H, W, C) whose center is nearest to the maximum of the map."""
    image_shape = np.array(pixels.shape[:2])
    crop_shape = image_shape.clip(max=THUMBNAIL_SIZE)
    peak_position = np.array(np.unravel_index(anomaly_map.argmax(), anomaly_map.shape))
    center = (peak_position + 0.5) * image_shape / anomaly_map.shape
    top, left = (center - crop_shape / 2).clip(0, image_shape - crop_shape).astype(int)
    height, width = crop_shape.tolist()
    return create_thumbnail(pixels[top : top + height, left : left + width], width, height)


def _plot_scores(scores: FloatArray, threshold: float) -> Chart:
    chart = Chart("Distribution of the scores", "The counts are on a logarithmic scale.")
    with chart.create_axes("Anomaly score", "Images", size_inches=(4.8, 2.2)) as axes:
        axes.hist(scores.astype(np.float64), HISTOGRAM_BIN_COUNT, log=True)
        axes.axvline(threshold, color=SERIES_COLORS[1], linestyle="--", label="Threshold")
        # The default labels of a logarithmic axis are formulas, which these charts do not parse.
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        axes.set_ylim(bottom=0.5)
    return chart
