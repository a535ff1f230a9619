"""`DistillationMethod`, and the teacher's pass that precedes it."""

from dataclasses import replace
from functools import cached_property
from typing import override

from twinview.checkpoint.run_directory import RunDirectory
from twinview.checkpoint.serialization import compute_tensor_digest
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.config.user_config import UserConfig
from twinview.data.image_dataset import ImageDataset
from twinview.data.statistics import DatasetStatistics, compute_dataset_statistics
from twinview.distributed.process_group import DistributedContext
from twinview.errors import TwinviewError, format_parameter
from twinview.feature_cache import CachedFeatures
from twinview.methods.distillation.auto_config import (
    PretrainedStudent,
    select_distillation_config,
    select_invariant_augmentations,
    select_pretrained_student,
)
from twinview.methods.distillation.comparison import compare_with_teacher
from twinview.methods.distillation.heads import HEAD_DISTILLERS
from twinview.methods.distillation.student import finalize_student, init_projection
from twinview.methods.distillation.teacher_data import TeacherData, extract_teacher_data
from twinview.methods.distillation.time_budget import TimeBudget, select_sample_size
from twinview.methods.network_selection import Workload
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.training import profiling
from twinview.training.custom_components import CustomComponents
from twinview.training.method import ConfigSelection, PlanningContext, TrainingMethod, TrainingSession
from twinview.training.objectives.base import Objective
from twinview.training.session import run_training
from twinview.utils.atomic_io import write_json
from twinview.utils.hardware import ComputeResources
from twinview.utils.local_paths import parse_local_path
from twinview.utils.typing import PathLike


class DistillationMethod(TrainingMethod):
    """Trains a student to reproduce a teacher's cached embeddings, and the outputs of any supervised head.

    Args:
        user_config: The user's choices.
        components: The user's custom student backbone, if any.
        data: The teacher's features. The run's training images must be `data.training_features.images`.
        budget: The time budget of the whole call, or None if the length is given in steps or epochs.
    """

    name = "distill"

    def __init__(
        self, user_config: UserConfig, components: CustomComponents, data: TeacherData, budget: TimeBudget | None
    ) -> None:
        super().__init__(user_config, components)
        self.data = data
        self.budget = budget
        self.teacher = data.teacher

    @override
    def get_request_fields(self) -> dict[str, str | bool | None]:
        spec = self.teacher.spec
        # The fields that are None are omitted, so that the digests of existing runs stay valid.
        optional_fields = filter(None, (spec.anomaly, spec.decision_threshold, spec.value_mapping))
        teacher_config = (spec.image_size, self.teacher.classes, *optional_fields)
        return {"teacher": compute_tensor_digest(teacher_config, self.teacher.state_dict().values())}

    @override
    def load_source(self, statistics: DatasetStatistics, resources: ComputeResources) -> Encoder | None:
        if self._pretrained_student is not None:
            return self._pretrained_student.model
        return super().load_source(statistics, resources)

    @override
    def select_config(self, context: PlanningContext) -> ConfigSelection:
        planned_layer = select_invariant_augmentations(self.teacher, self.data.statistics)
        planned_layer["sample"] = self.data.sample_size
        if (student := self._pretrained_student) is not None:
            planned_layer["init"] = student.model.name
            if student.image_size is not None:
                planned_layer["image_size"] = student.image_size
        # The user's `time` covers the whole call, so the part that remains for the steps takes precedence over it.
        length_layer = self._select_training_length()
        default_layer, reason = select_distillation_config(
            Workload.from_context(context), planned_layer | context.explicit_layer | length_layer, context.source
        )
        return ConfigSelection([default_layer, planned_layer, context.explicit_layer, length_layer], [reason])

    @override
    def validate_config(self, recipe: Recipe, context: PlanningContext) -> None:
        if recipe.head_layers:
            raise TwinviewError(
                f"A student predicts its teacher's embeddings and has no projection head; got "
                f"{format_parameter('head_layers', recipe.head_layers)}. Omit {format_parameter('head_layers')}."
            )

    @override
    def build_model_config(self, recipe: Recipe, context: PlanningContext) -> ModelConfig:
        return replace(super().build_model_config(recipe, context), projection_dim=self.teacher.embedding_dim)

    @override
    def on_train_start(self, session: TrainingSession) -> None:
        # Muon is the default for students with random weights, whose features a regression cannot use yet.
        if session.is_new and session.recipe.optimizer != "muon":
            init_projection(session.model, self._select_targets(session))

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        head_weight = self.teacher.head.state_dict()["weight"] if self.teacher.classes else None
        objective_type = HEAD_DISTILLERS[self.teacher.task.name].objective_type
        return objective_type(self._select_targets(session).to_tensor(), head_weight)

    @override
    def on_train_end(self, session: TrainingSession) -> None:
        targets = self._select_targets(session)
        finalize_student(session.model, targets, self.data.holdout, self.data.positive_class)
        if session.distributed.is_main_process:
            comparison = compare_with_teacher(session.model, targets, self.data.holdout, self.data.positive_class)
            write_json(session.run.student_report_path, comparison)

    @cached_property
    def _pretrained_student(self) -> PretrainedStudent | None:
        """The published weights that the student starts from, unless the user supplies others through `init`."""
        overrides = self.user_config.overrides
        if "init" in overrides:
            return None
        measure_speed = self.budget is not None
        return select_pretrained_student(self.teacher, self.data.statistics, overrides, measure_speed=measure_speed)

    def _select_training_length(self) -> ConfigLayer:
        if self.budget is None:
            return ConfigLayer()
        seconds_per_image = 0.0
        if (student := self._pretrained_student) is not None:
            image_size = student.image_size or student.model.spec.image_size
            seconds_per_image = profiling.measure_seconds_per_image(student.model, image_size)
        image_count = len(self.data.training_features)
        return ConfigLayer(time=self.budget.compute_training_seconds(seconds_per_image, image_count))

    def _select_targets(self, session: TrainingSession) -> CachedFeatures:
        """Return the teacher's features of the images that could be decoded for the student, in their order."""
        return self.data.training_features.select_subset(session.decoded.source_indices)


def train_student(
    teacher: Encoder,
    dataset: ImageDataset,
    output_directory: PathLike,
    user_config: UserConfig,
    *,
    components: CustomComponents,
    budget: TimeBudget | None,
    distributed: DistributedContext,
    checkpoint_interval_seconds: float | None = None,
) -> Encoder:
    """Embed the images with the teacher, then start or resume the student's run. Every process calls this.

    Args:
        teacher: The model to distill, on the training device.
        dataset: The unlabeled images.
        output_directory: The run directory: new, empty, or that of the run to resume.
        user_config: The user's choices.
        components: The user's custom student backbone, if any.
        budget: The time budget of the whole call, or None if the length is given in steps or epochs.
        distributed: The processes that train together.
        checkpoint_interval_seconds: The time between checkpoints, or None for the default.

    Returns:
        The finished student.

    Raises:
        TwinviewError: If the config is invalid, or the directory holds a different run.
    """
    run = RunDirectory(parse_local_path("out", output_directory))
    statistics = compute_dataset_statistics(dataset)
    existing_metadata = distributed.run_on_main_process(run.read_existing_metadata)
    if existing_metadata is None:
        sample_size = distributed.run_on_main_process(
            lambda: select_sample_size(teacher, statistics, user_config.overrides, budget)
        )
    else:
        sample_size = existing_metadata.recipe.sample or len(dataset)
    data = extract_teacher_data(teacher, statistics, sample_size, run if existing_metadata else None, distributed)
    result = run_training(
        DistillationMethod(user_config, components, data, budget),
        data.training_features.images,
        output_directory,
        teacher.device,
        checkpoint_interval_seconds=checkpoint_interval_seconds,
    )
    return result.model
