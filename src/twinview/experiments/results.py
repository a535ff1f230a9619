"""Draw a study's conclusions, and write its table, charts and report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from twinview.evaluation.splits import DataSplit
from twinview.experiments.definitions import EXPERIMENTS, Experiment, ResultRow
from twinview.experiments.figures import create_charts, create_tradeoff_chart
from twinview.experiments.hypothesis_tests import HypothesisResult, evaluate_hypothesis
from twinview.experiments.metadata import SWEEP_KIND, StudyMetadata
from twinview.experiments.ranking import compute_accuracy_interval, rank_arms
from twinview.experiments.summary_table import METRIC_TITLES, aggregate_seeds, format_table_cells
from twinview.experiments.temperature_selection import recommend_temperature
from twinview.metrics.classification import Metric
from twinview.reporting.experiment_report import write_experiment_report
from twinview.utils.csv_io import write_csv
from twinview.utils.output_file import OutputFile

REPORT_FILENAME = "study.html"
SWEEP = Experiment("Each arm is the run that pretrain gives with its settings.", arms=(), hypotheses=())
LABEL_FREE_METRICS = ("effective_rank", "uniformity", "alignment", "positive_top1")
# A rank correlation over fewer distinct accuracies says nothing.
MIN_CORRELATION_POINT_COUNT = 3


class StudyResult(TypedDict):
    """The result of `study`, which is also the contents of results.json.

    Attributes:
        kind: The name of the experiment.
        steps: The length of an arm, at the base batch size. In a sweep it is 0, and each row has its own.
        metric: What each `top1` holds: top-1 accuracy, or balanced accuracy for imbalanced classes.
        rows: One row per arm, aggregated over its seeds.
        runs: One row per arm and seed.
        claims: The hypotheses that could be tested.
        conclusions: The findings as sentences.
        page: The path of the report.
        recommended_temperature: For the temperature study. None if no temperature is better beyond noise.
        winner: For a sweep, the name of the arm that beats all others beyond noise, or None.
    """

    kind: str
    steps: int
    metric: Metric
    rows: list[ResultRow]
    runs: list[ResultRow]
    claims: list[HypothesisResult]
    conclusions: list[str]
    page: str
    recommended_temperature: NotRequired[float | None]
    winner: NotRequired[str | None]


def write_results(
    output_directory: Path,
    metadata: StudyMetadata,
    run_rows: Sequence[ResultRow],
    split: DataSplit | None,
    overwrite: bool,
    caveats: Sequence[str] = (),
) -> StudyResult:
    """Analyze a study's runs, and write results.csv, results.json, the charts and the report.

    Args:
        output_directory: The study's directory.
        metadata: Its metadata.
        run_rows: One row per arm and seed.
        split: The labeled images that the arms were scored on, if any.
        overwrite: Whether to replace output files that have been edited.
        caveats: Sentences to append to the conclusions.

    Returns:
        The contents of results.json.

    Raises:
        TwinviewError: If an output file has been edited and `overwrite` is False.
    """

    def create_output(filename: str) -> OutputFile:
        return OutputFile(output_directory / filename, overwrite, use_local_registry=True)

    is_sweep = metadata.request.kind == SWEEP_KIND
    experiment = SWEEP if is_sweep else EXPERIMENTS[metadata.request.kind]
    report_output = create_output(REPORT_FILENAME)
    result = _analyze_runs(experiment, metadata, run_rows, split, report_output.path)
    result["conclusions"] += caveats
    charts = create_charts(experiment, result["rows"])
    if is_sweep and split:
        charts["tradeoff"] = create_tradeoff_chart(result["rows"])

    csv_rows = [
        {key: value for key, value in row.items() if key != "settings"} | row.get("settings", {})
        for row in result["runs"]
    ]
    columns = list(dict.fromkeys(column for row in csv_rows for column in row))
    write_csv(create_output("results.csv"), columns, ([row.get(column) for column in columns] for row in csv_rows))
    create_output("results.json").write_bytes(json.dumps(result, indent=1).encode())
    for name, chart in charts.items():
        create_output(f"{name}.svg").write_bytes(chart.svg)
    write_experiment_report(
        report_output,
        title=f"{metadata.request.kind.capitalize()} study",
        description=experiment.description,
        image_count=metadata.request.image_count,
        encoder=metadata.base_config.get("encoder"),
        step_count=metadata.step_count,
        seed_count=metadata.request.seed_count,
        is_balanced=result["metric"] == "mean_per_class",
        conclusions=result["conclusions"],
        charts=charts.values(),
        table=format_table_cells(result["rows"]),
    )
    return result


def _analyze_runs(
    experiment: Experiment,
    metadata: StudyMetadata,
    run_rows: Sequence[ResultRow],
    split: DataSplit | None,
    report_path: Path,
) -> StudyResult:
    arm_rows = aggregate_seeds(run_rows)
    metric: Metric = split.metric if split else "top1"
    hypothesis_results = [
        hypothesis_result
        for hypothesis in experiment.hypotheses
        if (hypothesis_result := evaluate_hypothesis(hypothesis, arm_rows, split))
    ]
    conclusions = [hypothesis_result["sentence"] for hypothesis_result in hypothesis_results]
    if correlation_sentence := _describe_label_free_correlations(arm_rows):
        conclusions.append(correlation_sentence)
    if metric == "mean_per_class":
        conclusions.append("The classes are imbalanced, so each top-1 here is balanced accuracy: the mean recall.")
    if experiment is SWEEP and split:
        for row in arm_rows:
            row["interval"] = compute_accuracy_interval(row, split)
    result = StudyResult(
        kind=metadata.request.kind,
        steps=metadata.step_count,
        metric=metric,
        rows=_remove_per_image_results(arm_rows),
        runs=_remove_per_image_results(run_rows),
        claims=hypothesis_results,
        conclusions=conclusions,
        page=str(report_path),
    )
    if experiment is SWEEP:
        result["winner"], sentence = rank_arms(arm_rows, split)
        conclusions.insert(0, sentence)
    elif recommendation := recommend_temperature(arm_rows, metadata.base_config["temperature"], split):
        result["recommended_temperature"] = recommendation.temperature
        conclusions.insert(0, recommendation.sentence)
    return result


def _remove_per_image_results(rows: Sequence[ResultRow]) -> list[ResultRow]:
    return [{key: value for key, value in row.items() if key != "hits"} for row in rows]


def _describe_label_free_correlations(arm_rows: Sequence[ResultRow]) -> str | None:
    """State how well each metric that needs no labels ranks the arms by accuracy."""
    from scipy.stats import spearmanr

    rows = [row for row in arm_rows if "top1" in row and "uniformity" in row]
    accuracies = [row["top1"] for row in rows]
    if len(set(accuracies)) < MIN_CORRELATION_POINT_COUNT:
        return None
    correlations = []
    for metric in LABEL_FREE_METRICS:
        values = [row[metric] for row in rows]
        if len(set(values)) > 1:
            correlations.append(f"{METRIC_TITLES[metric]} {spearmanr(values, accuracies)[0]:+.2f}")
    return (
        f"Rank correlation of the label-free metrics with accuracy, over {len(rows)} arms: {', '.join(correlations)}."
    )
