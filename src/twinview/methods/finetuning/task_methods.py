"""The training methods of `finetune` for tags and for values."""

from dataclasses import replace
from typing import override

import numpy as np
import torch
from torch.nn import functional as F

from twinview.config.types import TaskName
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.methods.finetuning.method import OOD_SAMPLE_SIZE, FinetuningMethod
from twinview.methods.finetuning.probe_fitting import ProbeInputs, load_probe
from twinview.methods.logit_scaling import scale_logits
from twinview.models.encoder import Encoder
from twinview.probes.calibration import compute_mean_confidence, find_scale_for_confidence
from twinview.probes.embedding_layout import EmbeddingLayout
from twinview.probes.tag_probe import fit_tag_probe
from twinview.probes.task_estimates import TagEstimate, ValueEstimate, estimate_tag_scores, estimate_value_scores
from twinview.probes.value_probe import fit_value_probe
from twinview.training.method import TrainingSession
from twinview.training.objectives.base import Objective
from twinview.training.objectives.tags_and_values import TagObjective, ValueObjective
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices
from twinview.utils.text import format_count
from twinview.utils.typing import Array, IntArray

MAX_LISTED_TAG_COUNT = 10  # Keeps a warning readable if there are hundreds of tags.


class TagFinetuningMethod(FinetuningMethod):
    """Fine-tuning of a model that gives each image any number of tags."""

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        return TagObjective(session.model.task.encode_labels(session.decoded.images.labels))

    @override
    def _initialize_head(self, model: Encoder, inputs: ProbeInputs) -> TagEstimate | None:
        _warn_about_constant_tags(model.classes, inputs)
        fit = fit_tag_probe(
            inputs.features,
            inputs.targets,
            inputs.design.cluster_ids,
            inputs.unlabeled_features,
            EmbeddingLayout.from_model(model),
            inputs.design.is_testable,
        )
        load_probe(model, fit.probe)
        return estimate_tag_scores(fit, model.classes, inputs.targets, inputs.design, inputs.unlabeled_features)

    @override
    def _transfer_calibration(self, sample: CachedFeatures, initial_model: Encoder) -> None:
        # Each tag of each image is a softmax over the logits 0 and x.
        initial_logits, logits = (
            F.pad(torch.from_numpy(features.compute_head_outputs()).view(-1, 1), (1, 0))
            for features in (extract_features(initial_model, sample.decoded), sample)
        )
        scale_logits(sample.model, find_scale_for_confidence(logits, compute_mean_confidence(initial_logits)))

    @override
    def _sample_labeled_indices(self, targets: Array) -> IntArray:
        # Each image counts as its rarest tag. An image without a tag gets the index of the last column.
        rarities = np.pad(targets / np.maximum(targets.sum(0), 1), ((0, 0), (0, 1)), constant_values=0.5 / len(targets))
        return super()._sample_labeled_indices(rarities.argmax(1))


class ValueFinetuningMethod(FinetuningMethod):
    """Fine-tuning of a model that gives each image a value with a prediction interval."""

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        model = session.model
        assert model.spec.value_mapping is not None
        values = model.task.encode_labels(session.decoded.images.labels)
        return ValueObjective(*model.spec.value_mapping.find_output_ranges(values))

    @override
    def _initialize_head(self, model: Encoder, inputs: ProbeInputs) -> ValueEstimate | None:
        fit = fit_value_probe(
            inputs.features,
            inputs.targets,
            inputs.design.cluster_ids,
            inputs.unlabeled_features,
            EmbeddingLayout.from_model(model),
            inputs.design.is_testable,
        )
        load_probe(model, fit.probe)
        model.spec = replace(model.spec, value_mapping=fit.mapping)
        return estimate_value_scores(fit, inputs.targets, inputs.design)

    @override
    def _transfer_calibration(self, sample: CachedFeatures, initial_model: Encoder) -> None:
        """Keep the probe's interval, since fine-tuning leaves no held-out label to measure another one on."""

    @override
    def _sample_labeled_indices(self, targets: Array) -> IntArray:
        return sample_indices(len(targets), OOD_SAMPLE_SIZE, sort=True)


FINETUNING_METHODS: dict[TaskName, type[FinetuningMethod]] = {
    "single-label": FinetuningMethod,
    "multi-label": TagFinetuningMethod,
    "regression": ValueFinetuningMethod,
}


def _warn_about_constant_tags(tags: list[str], inputs: ProbeInputs) -> None:
    for is_constant, quantifier in ((~inputs.targets.any(0), "no"), (inputs.targets.all(0), "every")):
        if names := [tags[index] for index in np.flatnonzero(is_constant)]:
            logger.warning(
                f"The model cannot learn {format_count(len(names), 'tag')} that {quantifier} training image has: "
                f"{', '.join(names[:MAX_LISTED_TAG_COUNT])}. Label images with and without each tag."
            )
