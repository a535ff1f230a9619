"""The page of `evaluate`: a model's scores, and its errors with its predictions as suggested labels."""

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.image_dataset import ImageDataset
from twinview.evaluation.classification_report import ClassificationReportWithImages
from twinview.evaluation.task_report import TaskReportWithImages
from twinview.models.encoder import Encoder
from twinview.reporting.heatmaps import HEATMAP_LEGEND, create_heatmap_urls
from twinview.reporting.review.evaluation_summary import summarize_classification_report, summarize_task_report
from twinview.reporting.review.model import Item, ReviewPage, Section, create_excluded_section
from twinview.reporting.review.writer import write_review_page
from twinview.utils.output_file import OutputFile

HEATMAP_SIZE = 320  # A page embeds its images, so this bounds its size.
ERROR_DESCRIPTION = (
    "The largest errors come first. Some of them may be label errors. Correcting only those that the model disagrees "
    "with raises its score, so accept a prediction only if the label is clearly wrong."
)


def write_evaluation_page(
    output: OutputFile,
    dataset: ImageDataset,
    model: Encoder,
    result: ClassificationReportWithImages | TaskReportWithImages,
) -> None:
    """Write a page on which the user inspects a model's errors and corrects wrong labels.

    If the model has an anomaly detector, each image is shown beside its heat map.

    Args:
        output: The HTML file to write.
        dataset: All images, including those that were not scored.
        model: The model that was evaluated.
        result: Its report, and the images to show.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    manifest = ReviewManifest.from_dataset(dataset, model)
    legend = "" if model.anomaly_detector is None else f" {HEATMAP_LEGEND}"
    detection_sections = []
    if isinstance(result, TaskReportWithImages):
        summary = summarize_task_report(result.report)
        captions = [
            f"Predicted {entry['predicted']} · error {entry['error']:.3g}" for entry in result.report["mistakes"]
        ]
    else:
        summary = summarize_classification_report(result.report)
        captions = [
            f"Predicted {entry['predicted']} ({entry['confidence']:.0%})" for entry in result.report["mistakes"]
        ]
        if detections := _create_items(manifest, model, result.detected_images):
            description = f"The most confident come first, without those of the most common class.{legend}"
            detection_sections.append(Section("Correctly classified images", description, detections))

    predicted_labels = [entry["predicted"] for entry in result.report["mistakes"]]
    errors = [
        item._replace(caption=caption, suggested_label=label)
        for item, caption, label in zip(
            _create_items(manifest, model, result.misclassified_images), captions, predicted_labels, strict=True
        )
    ]
    sections = [Section("Errors", ERROR_DESCRIPTION + legend, errors), *detection_sections]
    sections += create_excluded_section(manifest)
    page = ReviewPage(f"Evaluation of {model.name}", manifest, summary, sections, next_command="evaluate")
    write_review_page(output, page, model)


def _create_items(manifest: ReviewManifest, model: Encoder, images: ImageDataset) -> list[Item]:
    rows = manifest.find_rows(images)
    if model.anomaly_detector is None:
        return [Item(row) for row in rows]
    overlay_urls = create_heatmap_urls(images, model, HEATMAP_SIZE)
    return [Item(row, overlay_url=url) for row, url in zip(rows, overlay_urls, strict=True)]
