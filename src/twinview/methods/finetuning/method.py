"""The training method of `finetune`."""

from dataclasses import replace
from typing import override

import numpy as np
import torch

from twinview.checkpoint.loading import load_initial_model
from twinview.curation.image_signatures import create_signature_table
from twinview.data.image_dataset import ImageDataset, hash_group_names
from twinview.evaluation.splits import sample_per_class_indices
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.methods.finetuning.decision_threshold import log_threshold_estimate, transfer_threshold
from twinview.methods.finetuning.probe_fitting import ProbeInputs, collect_probe_inputs, fit_class_probe, load_probe
from twinview.methods.finetuning.supervised import SupervisedTraining
from twinview.methods.finetuning.task import FinetuningTask
from twinview.methods.logit_scaling import scale_logits
from twinview.models.config import DecisionThreshold
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.models.provenance import LabelTable, TrainingDataHashes
from twinview.probes.accuracy_estimate import AccuracyEstimate
from twinview.probes.calibration import compute_mean_confidence, find_scale_for_confidence
from twinview.probes.task_estimates import TagEstimate, ValueEstimate
from twinview.training.method import TrainingSession
from twinview.utils.atomic_io import write_json
from twinview.utils.typing import Array, IntArray

Estimate = AccuracyEstimate | TagEstimate | ValueEstimate

# The out-of-distribution detector is fitted to about this many labeled images, and to as many unlabeled ones. The
# limit bounds the extra pass that a fine-tuned backbone needs.
OOD_SAMPLE_SIZE = 1000
MIN_OOD_SAMPLES_PER_CLASS = 2  # Applies if there are so many classes that an equal part of the sample is smaller.


class FinetuningMethod(SupervisedTraining):
    """Supervised training of a classifier that is used for prediction, and that can be updated with more labels.

    The model stores its labels and gets an out-of-distribution detector. With the default recipe, its head starts from
    a calibrated probe, whose accuracy estimate goes to estimate.json. The run may then have no training step.
    This class is for single labels. `task_methods` has its subclasses for tags and values.
    """

    def __init__(
        self, task: FinetuningTask, unlabeled_images: ImageDataset, inferred_label_paths: frozenset[str]
    ) -> None:
        """Store the inputs that are needed before and after the training steps.

        Args:
            task: The source model, the classes and the user's config.
            unlabeled_images: Images for the probe and the out-of-distribution detector. There may be none.
            inferred_label_paths: The training images whose labels came from a cluster name or from `predict`.
        """
        super().__init__(task)
        self._unlabeled_images = unlabeled_images
        self._inferred_label_paths = inferred_label_paths
        self._estimate: Estimate | None = None

    @override
    def on_train_start(self, session: TrainingSession) -> None:
        super().on_train_start(session)
        if not session.is_new:
            return
        if session.distributed.is_main_process:
            self._initialize_model(session)
        session.model.spec = session.distributed.broadcast_object(session.model.spec)

    def _initialize_model(self, session: TrainingSession) -> None:
        """Fit the head, and record the training images in the model's provenance."""
        model = session.model
        # This precedes the saving of the initial weights, from which a resumed run restores the labels.
        training_data = self._add_labels(session, model.provenance.training_data)
        if self.task.starts_from_probe:
            self._estimate = self._initialize_head(model, self._collect_probe_inputs(session, model))
            if len(self._unlabeled_images):
                training_data = training_data.add_unlabeled(decode_dataset(model, self._unlabeled_images).hashes)
        model.provenance = replace(model.provenance, training_data=training_data)

    @override
    def on_train_end(self, session: TrainingSession) -> None:
        model = session.model
        samples = [extract_features(model, images) for images in self._sample_in_distribution_images(session)]
        model.fit_ood_detector(torch.cat([sample.read_backbone_features(np.arange(len(sample))) for sample in samples]))
        if self.task.starts_from_probe and session.distributed.is_main_process:
            self._finish_calibration(session, samples[-1])
        if self.task.recall_target is not None:
            _set_threshold(model, session.distributed.broadcast_object(model.spec.decision_threshold))

    def _finish_calibration(self, session: TrainingSession, sample: CachedFeatures) -> None:
        """Carry the probe's calibration over to a fine-tuned model, and write estimate.json."""
        if session.recipe.steps != 0:
            initial_model = load_initial_model(session.model)
            self._transfer_calibration(sample, initial_model)
            if not session.is_new:  # The estimate was computed by the interrupted process, and was not saved.
                self._estimate = self._initialize_head(
                    initial_model, self._collect_probe_inputs(session, initial_model)
                )
        if self._estimate:
            write_json(session.run.estimate_path, self._estimate)
        else:
            session.run.estimate_path.unlink(missing_ok=True)

    def _add_labels(self, session: TrainingSession, training_data: TrainingDataHashes) -> TrainingDataHashes:
        """Return `training_data` with this run's labels, and with the signatures of their images."""
        model = session.model
        dataset = session.decoded.images
        labels = LabelTable.from_labels(
            session.decoded.hashes,
            dataset.labels,
            model.classes,
            group_keys=hash_group_names(dataset.groups),
            is_inferred=np.array([path in self._inferred_label_paths for path in dataset.paths]),
        )
        signatures = training_data.signatures.merge(create_signature_table(dataset, model.spec))
        return replace(training_data, labels=labels, signatures=signatures)

    def _collect_probe_inputs(self, session: TrainingSession, model: Encoder) -> ProbeInputs:
        return collect_probe_inputs(
            model, self.task.source, session.decoded.images, self._unlabeled_images, self._inferred_label_paths
        )

    def _initialize_head(self, model: Encoder, inputs: ProbeInputs) -> Estimate | None:
        """Load a calibrated probe into `model`, and return the estimate of its scores."""
        probe, estimate = fit_class_probe(model, inputs, self.task.recall_target)
        load_probe(model, probe)
        if estimate and (threshold := estimate.get("decision_threshold")):
            log_threshold_estimate(threshold)
            _set_threshold(
                model,
                DecisionThreshold(threshold["positive_class"], threshold["probability"], threshold["target_recall"]),
            )
        return estimate

    def _transfer_calibration(self, sample: CachedFeatures, initial_model: Encoder) -> None:
        """Give the fine-tuned model of `sample` the confidence and the threshold of its probe."""
        _match_confidence(sample, initial_model)
        _set_threshold(sample.model, transfer_threshold(sample, initial_model))

    def _sample_in_distribution_images(self, session: TrainingSession) -> list[ImageDataset]:
        """Return a sample of the labeled images, then a sample of the unlabeled ones if there are any."""
        dataset = session.decoded.images
        targets = session.model.task.encode_labels(dataset.labels)
        samples = [dataset.select_subset(self._sample_labeled_indices(targets))]
        if len(self._unlabeled_images):
            samples.append(self._unlabeled_images.sample_subset(OOD_SAMPLE_SIZE))
        return samples

    def _sample_labeled_indices(self, targets: Array) -> IntArray:
        """Sample the classes equally, which keeps the images of a rare one from being out-of-distribution."""
        max_per_class = max(MIN_OOD_SAMPLES_PER_CLASS, OOD_SAMPLE_SIZE // len(self.task.classes))
        return sample_per_class_indices(np.arange(len(targets)), targets, max_per_class, np.random.default_rng(0))


def _set_threshold(model: Encoder, threshold: DecisionThreshold | None) -> None:
    model.spec = replace(model.spec, decision_threshold=threshold)


def _match_confidence(features: CachedFeatures, initial_model: Encoder) -> None:
    """Scale the logits of the fine-tuned model of `features` to the mean confidence of its calibrated probe.

    Fine-tuning leaves no held-out label to calibrate on, and changes the accuracy little.
    """
    initial_logits = extract_features(initial_model, features.decoded).compute_head_outputs()
    confidence = compute_mean_confidence(torch.from_numpy(initial_logits))
    factor = find_scale_for_confidence(torch.from_numpy(features.compute_head_outputs()), confidence)
    scale_logits(features.model, factor)
