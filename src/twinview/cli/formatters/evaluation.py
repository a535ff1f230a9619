"""Format the result of `evaluate`."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from twinview.cli.formatters.tables import format_percentage, format_table
from twinview.cli.formatters.task_scores import format_task_comparison, format_task_scores
from twinview.utils.text import format_count

if TYPE_CHECKING:
    from twinview.commands.evaluate import ClassifierEvaluation, Evaluation, ModelEvaluation, MultiDatasetEvaluation
    from twinview.evaluation.comparison import Comparison
    from twinview.evaluation.evaluator import EncoderEvaluation, TaskEncoderEvaluation
    from twinview.evaluation.task_comparison import TaskComparison
    from twinview.metrics.task_scores import TaskScores

# Only the most frequent confusions are printed. `--json` has the whole confusion matrix.
MAX_LISTED_CONFUSION_COUNT = 5


def format_evaluation_result(result: Evaluation | MultiDatasetEvaluation) -> Iterator[str]:
    """Format the result of `evaluate`.

    Args:
        result: The return value of `twinview.evaluate`.

    Yields:
        A table and a verdict for each dataset.
    """
    evaluations = cast(Any, result).get("data_sets", [result])
    for evaluation in evaluations:
        has_probes = "models" in evaluation
        yield from _format_encoder_evaluation(evaluation) if has_probes else _format_model_evaluation(evaluation)
    if "models" in evaluations[0]:
        model_name = shlex.quote(evaluations[0]["models"][0]["name"])
        task_option = f" --task {evaluations[0]['task']}" if "task" in evaluations[0] else ""
        yield f"Next: twinview finetune {model_name} LABELED_IMAGES{task_option} --out runs/classifier"
    else:
        yield f"Next: twinview pick {shlex.quote(evaluations[0]['model'])} IMAGES --count 20 --out sheet.html"


def _format_encoder_evaluation(evaluation: EncoderEvaluation | TaskEncoderEvaluation) -> Iterator[str]:
    contents = format_count(len(evaluation["classes"]), "tag" if "task" in evaluation else "class")
    yield from _format_comparison(
        evaluation, f"{evaluation['data']}: {contents if evaluation['classes'] else 'values'}"
    )
    if evaluation["against_stock"]:
        yield from _format_comparison(evaluation["against_stock"], "Against a frozen pretrained model")
    yield evaluation["verdict"]
    yield ""


def _format_model_evaluation(evaluation: ModelEvaluation) -> Iterator[str]:
    if evaluation["as_encoder"]:
        yield "The classifier's features, with new probes:"
        yield from _format_encoder_evaluation(evaluation["as_encoder"])
    if "per_class" in evaluation:
        yield from _format_class_scores(cast("ClassifierEvaluation", evaluation))
    else:
        yield f"Predictions on {evaluation['data']}:"
        yield from format_task_scores(cast("TaskScores", evaluation))
    if evaluation["out"]:
        yield f"Wrote {evaluation['out']}"
    else:
        yield "To see the most confident errors, add --out mistakes.html"
    yield evaluation["verdict"]
    yield ""


def _format_class_scores(evaluation: ClassifierEvaluation) -> Iterator[str]:
    from twinview.evaluation.classification_report import find_top_confusions

    rows = [[f"Predictions on {evaluation['data']}", "images", "precision", "recall"]]
    for entry in evaluation["per_class"]:
        precision = "-" if entry["precision"] is None else f"{entry['precision']:.1f}%"
        recall = format_percentage(entry["recall"], entry["recall_interval"])
        rows.append([entry["name"], f"{entry['images']:,}", precision, recall])
    yield from format_table(rows)
    yield ""
    for true_class, predicted_class, count in find_top_confusions(evaluation, MAX_LISTED_CONFUSION_COUNT):
        yield f"{true_class} was misclassified as {predicted_class} {format_count(count, 'time')}."
    yield f"The expected calibration error is {evaluation['calibration_error']:.2f}."


def _format_comparison(comparison: Comparison | TaskComparison, title: str) -> Iterator[str]:
    introduction = (
        f"{title}, {format_count(comparison['train_images'], 'training label')}, tested on "
        f"{format_count(comparison['test_images'], 'image')} of {comparison['tested_on']}."
    )
    if "task" in comparison:
        yield from format_task_comparison(cast("TaskComparison", comparison), introduction)
    else:
        yield from _format_class_comparison(comparison, introduction)


def _format_class_comparison(comparison: Comparison, introduction: str) -> Iterator[str]:
    metric = comparison["metric"]
    has_balanced_classes = metric == "top1"
    unit_sentence = "Accuracy in %:" if has_balanced_classes else "The classes are imbalanced. Balanced accuracy in %:"
    yield f"{introduction} Chance is {comparison['chance']:.1f}%. {unit_sentence}"
    yield ""
    few_label_titles = [f"{point['per_class']}/class" for point in comparison["models"][0]["few_labels"]]
    other_metric_title = "balanced" if has_balanced_classes else "top-1"
    rows = [["", "linear", "95% interval", "kNN", *few_label_titles, other_metric_title, "top-5"]]
    for model in comparison["models"]:
        linear_scores = model["linear"]
        lower, upper = linear_scores["top1_interval" if has_balanced_classes else "mean_per_class_interval"]
        rows.append(
            [
                f"{model['name']} (leaked)" if model["leaked"] else model["name"],
                f"{linear_scores[metric]:.1f}",
                f"{lower:.1f}-{upper:.1f}",
                f"{model['knn'][metric]:.1f}",
                *(f"{point[metric]:.1f} ±{point['spread']:.1f}" for point in model["few_labels"]),
                f"{linear_scores['mean_per_class' if has_balanced_classes else 'top1']:.1f}",
                f"{linear_scores['top5']:.1f}",
            ]
        )
    yield from format_table(rows)
    yield ""
