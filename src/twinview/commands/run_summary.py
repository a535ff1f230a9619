"""The summary of a finished run, which the CLI prints in place of the model that a training command returns."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict, cast

from twinview.checkpoint.run_directory import RunDirectory
from twinview.methods.distillation.comparison import StudentComparison
from twinview.methods.finetuning.label_updates import LabelChange
from twinview.methods.finetuning.method import Estimate
from twinview.methods.finetuning.scoring import ClassifierScores, TagModelScores, ValueModelScores
from twinview.models.encoder import Encoder
from twinview.utils.atomic_io import read_json


class RunSummary(TypedDict):
    """The `--json` output of `adapt`, `pretrain`, `finetune` and `distill`.

    Attributes:
        run: The run directory.
        images: Number of training images.
        steps: Number of optimizer steps.
        preparing_seconds: Time spent before the first step.
        training_seconds: Time spent in the training loop.
        recipe: The resolved settings.
        input_shape: The height and width of the model's input in pixels.
        has_anomaly_model: Whether the model has a patch-level anomaly model.
        decision_threshold: A classifier's threshold for its positive class.
        last: The last record of metrics.jsonl.
        skipped: The reason for skipping each unreadable file, by path.
        scores: A supervised model's scores on held-out images.
        estimate: Its cross-validated scores.
        student: A student's comparison with its teacher.
        label_changes: The labels changed by the update that produced this version of a classifier.
    """

    run: str
    images: int
    steps: int
    preparing_seconds: float
    training_seconds: float | None
    recipe: dict[str, Any]
    input_shape: list[int]
    has_anomaly_model: bool
    decision_threshold: dict[str, Any] | None
    last: dict[str, float] | None
    skipped: dict[str, str]
    scores: ClassifierScores | TagModelScores | ValueModelScores | None
    estimate: Estimate | None
    student: StudentComparison | None
    label_changes: list[LabelChange] | None


def read_run_summary(model: Encoder) -> RunSummary:
    """Read the summary of the run that produced a model.

    Args:
        model: A model that a training command returned.

    Returns:
        The summary. A key that does not apply to the training method is None.
    """
    assert model.provenance.run_directory
    run = RunDirectory(model.provenance.run_directory)
    metadata = run.read_metadata()
    decision_threshold = model.spec.decision_threshold
    return RunSummary(
        run=model.name,
        images=metadata.image_count,
        steps=metadata.total_steps,
        preparing_seconds=metadata.preparation_seconds,
        training_seconds=metadata.training_seconds,
        recipe=asdict(metadata.recipe),
        input_shape=list(model.spec.input_shape),
        has_anomaly_model=model.anomaly_detector is not None,
        decision_threshold=asdict(decision_threshold) if decision_threshold else None,
        last=next(reversed(run.read_metrics()), None),
        skipped=run.read_manifest().skipped,
        scores=_read_optional_json(run.scores_path, dict),
        estimate=cast(Estimate | None, run.read_estimate()),
        student=_read_optional_json(run.student_report_path, dict),
        label_changes=_read_optional_json(run.label_changes_path, list),
    )


def _read_optional_json(path: Path, container_type: type) -> Any:
    return read_json(path, container_type) if path.exists() else None
