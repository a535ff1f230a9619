"""Linear evaluation of an encoder and its baselines, on images whose labels none of them was trained on."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from twinview.config.types import Precision
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.targets import parse_targets
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.baselines import Baseline, BaselineKind, create_run_baselines, match_input_format
from twinview.evaluation.comparison import Candidate, Comparison, compare_candidates
from twinview.evaluation.leakage import remove_leaked_samples
from twinview.evaluation.splits import DataSplit, split_dataset
from twinview.evaluation.task_comparison import TaskComparison, compare_task_candidates
from twinview.evaluation.task_scoring import TASK_SCORERS
from twinview.evaluation.verdict import ComparisonOutcome, Verdict
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.probes.embedding_layout import EmbeddingLayout

ProbeName = Literal["lbfgs", "sgd", "tutorial", "wang-liu"]
# These probes are trained on augmented images, with a fine-tuning preset. The others are fitted to cached features.
SGD_PROBE_PRESETS = {"sgd": "simclr-linear", "wang-liu": "wang-liu-linear"}
# The pretrained baseline is compared on a sample, which it embeds in under a minute on two CPU cores.
MAX_PRETRAINED_TRAIN_IMAGES = 2000
MAX_PRETRAINED_TEST_IMAGES = 1000
OUTCOMES_FROM_WORST_TO_BEST: tuple[ComparisonOutcome, ...] = ("worse", "mixed", "noise", "helped")


class SGDProbeTrainer(Protocol):
    """A function that trains a linear head on a frozen encoder. It is injected, so this package needs no trainer."""

    def __call__(
        self,
        encoder: Encoder,
        dataset: ImageDataset,
        *,
        classes: list[str],
        preset: str,
        epochs: float | None,
        seed: int,
    ) -> Encoder:
        """Return a classifier of `classes` that has the features of `encoder`."""


class _DatasetFields(TypedDict):
    """What the evaluation of an encoder holds besides the comparisons.

    Attributes:
        data: The dataset's name.
        test_images_seen_in_pretraining: The number of test images that the encoder was trained on.
        test_images_copied_in_train: The number of test images that were excluded as duplicates of training images.
        skipped: The reason for each image that could not be decoded, by path.
    """

    data: str
    test_images_seen_in_pretraining: int
    test_images_copied_in_train: int
    skipped: dict[str, str]


class EncoderEvaluation(Comparison, _DatasetFields):
    """The comparison of an encoder with its baselines on one dataset of classes.

    `outcome` and `verdict` take `against_stock` into account.

    Attributes:
        against_stock: The comparison with the pretrained baseline, if there is one. A large dataset is sampled for it.
    """

    against_stock: Comparison | None


class TaskEncoderEvaluation(TaskComparison, _DatasetFields):
    """Like `EncoderEvaluation`, for a dataset of tags or values."""

    against_stock: TaskComparison | None


@dataclass(frozen=True)
class Evaluator:
    """The settings of a linear evaluation, which apply to the encoder and its baselines alike.

    Attributes:
        probe: The linear probe.
        probe_epochs: The length of an SGD probe's training, or None for its preset's.
        precision: The precision of all features, or None for each model's default.
        seed: The seed of the split, of the few-shot draws and of the probe.
        train_sgd_probe: Trains the probes in `SGD_PROBE_PRESETS`.
    """

    probe: ProbeName
    probe_epochs: float | None
    precision: Precision | None
    seed: int
    train_sgd_probe: SGDProbeTrainer

    def evaluate_encoder(
        self,
        encoder: Encoder,
        dataset: ImageDataset,
        user_baselines: Sequence[Baseline],
        pretrained_baseline: Baseline | None = None,
    ) -> EncoderEvaluation | TaskEncoderEvaluation:
        """Compare an encoder with the untrained network, its initial weights and further baselines.

        Args:
            encoder: The model under test. It is not modified.
            dataset: Labeled images.
            user_baselines: The baselines that the user named.
            pretrained_baseline: A baseline to compare with separately, on a sample.

        Returns:
            All scores, and the conclusion.

        Raises:
            TwinviewError: If `probe` does not suit the labels, no test image remains, or a baseline cannot decode an
                image that `encoder` can.
        """
        if dataset.task in TASK_SCORERS and self.probe != "lbfgs":
            raise TwinviewError(
                f"{format_parameter('probe', self.probe)} requires one class for each image, and the labels of "
                f"{dataset.name} are for {dataset.task}. Omit {format_parameter('probe')}."
            )
        decoded = decode_dataset(encoder, dataset)
        run_baselines = create_run_baselines(encoder, decoded)
        split = split_dataset(decoded.images, self.seed, find_duplicate_ids(decoded.images))
        if not len(split.test_indices):
            raise TwinviewError(
                f"All {split.test_duplicate_count:,} test images of {dataset.name} are duplicates of training images, "
                "so none can be scored."
            )
        # The training data of the run's baselines is a subset of the encoder's, so they exclude no further image.
        checked_models = [encoder, *(baseline.model for baseline in user_baselines)]
        split, leakages = remove_leaked_samples(split, decoded, checked_models)
        encoder_leakage, *baseline_leakages = leakages

        def generate_candidates() -> Iterator[Candidate]:
            yield self._create_candidate(encoder, decoded, split)._replace(is_leaked=encoder_leakage.is_leaked)
            for baseline in run_baselines:
                labeled_hashes = baseline.model.provenance.training_data.labeled
                has_test_labels = bool(np.isin(decoded.hashes[split.test_indices], labeled_hashes).any())
                candidate = self._create_baseline_candidate(baseline, encoder, decoded, split)
                yield candidate._replace(is_leaked=encoder_leakage.is_leaked and has_test_labels)
            for baseline, leakage in zip(user_baselines, baseline_leakages, strict=True):
                candidate = self._create_baseline_candidate(baseline, encoder, decoded, split)
                yield candidate._replace(is_leaked=leakage.is_leaked)

        comparison = self._compare_candidates(generate_candidates(), decoded.images, split)
        pretrained_comparison = None
        notes = []
        if pretrained_baseline and not encoder_leakage.is_leaked:
            pretrained_comparison = self._compare_on_sample(encoder, pretrained_baseline, decoded, split)
            _merge_pretrained_comparison(comparison, pretrained_comparison)
            if pretrained_comparison["outcome"] in ("worse", "mixed") and not encoder.spec.has_adapter:
                notes.append(_format_adapt_advice(dataset))
        elif not user_baselines and all(baseline.kind is BaselineKind.UNTRAINED for baseline in run_baselines):
            notes.append("The only baseline was an untrained network, and a pretrained model may be more accurate.")
        for model, leakage in zip(checked_models, leakages, strict=True):
            notes += leakage.list_caveats(model.name)
        comparison["verdict"] = " ".join([comparison["verdict"], *notes])
        dataset_fields = _DatasetFields(
            data=dataset.name,
            test_images_seen_in_pretraining=encoder_leakage.overlap_count,
            test_images_copied_in_train=split.test_duplicate_count,
            skipped=decoded.skipped,
        )
        evaluation = {**comparison, **dataset_fields, "against_stock": pretrained_comparison}
        return cast(EncoderEvaluation | TaskEncoderEvaluation, evaluation)

    def _compare_candidates(
        self, candidates: Iterable[Candidate], dataset: ImageDataset, split: DataSplit
    ) -> Comparison | TaskComparison:
        if dataset.task in TASK_SCORERS:
            return compare_task_candidates(candidates, split, parse_targets(dataset), self.seed)
        return compare_candidates(candidates, split, self.probe, self.seed)

    def _compare_on_sample(
        self, encoder: Encoder, baseline: Baseline, decoded: DecodedDataset, split: DataSplit
    ) -> Comparison | TaskComparison:
        """Compare with an expensive baseline on a bounded sample, with the probe that embeds each image once."""
        indices, sample_split = split.subsample(MAX_PRETRAINED_TRAIN_IMAGES, MAX_PRETRAINED_TEST_IMAGES, self.seed)
        sample = decoded.select_subset(indices)
        evaluator = replace(self, probe="lbfgs")
        candidates = [
            evaluator._create_candidate(encoder, sample, sample_split),
            evaluator._create_baseline_candidate(baseline, encoder, sample, sample_split),
        ]
        return evaluator._compare_candidates(candidates, sample.images, sample_split)

    def _create_candidate(self, encoder: Encoder, decoded: DecodedDataset, split: DataSplit) -> Candidate:
        return self._wrap_features(encoder.name, extract_features(encoder, decoded, self.precision), split)

    def _create_baseline_candidate(
        self, baseline: Baseline, encoder: Encoder, decoded: DecodedDataset, split: DataSplit
    ) -> Candidate:
        """Extract a baseline's features of the images that were decoded for `encoder`."""
        model = match_input_format(baseline.model, encoder)
        if model.spec.create_preprocessing({}) != encoder.spec.create_preprocessing({}):
            decoded = _decode_for_baseline(model, baseline.name, decoded.images)
        features = extract_features(model, decoded, self.precision or baseline.precision)
        return self._wrap_features(baseline.name, features, split)

    def _wrap_features(self, name: str, features: CachedFeatures, split: DataSplit) -> Candidate:
        logits = self._compute_sgd_probe_logits(features, split)
        return Candidate(name, features.to_tensor(), logits, layout=EmbeddingLayout.from_model(features.model))

    def _compute_sgd_probe_logits(self, features: CachedFeatures, split: DataSplit) -> Tensor | None:
        """Train the SGD probe and return its test logits, or return None if the probe is not trained by SGD."""
        if self.probe not in SGD_PROBE_PRESETS:
            return None
        classifier = self.train_sgd_probe(
            features.model,
            features.images.select_subset(split.train_indices),
            classes=split.classes,
            preset=SGD_PROBE_PRESETS[self.probe],
            epochs=self.probe_epochs,
            seed=self.seed,
        )
        return torch.from_numpy(classifier.apply_head(features.to_numpy(split.test_indices)))


def _merge_pretrained_comparison(comparison: Verdict, pretrained_comparison: Verdict) -> None:
    """Give `comparison` the worse of the two outcomes, because the encoder must outperform every baseline."""
    worse_comparison = min(
        (pretrained_comparison, comparison), key=lambda verdict: OUTCOMES_FROM_WORST_TO_BEST.index(verdict["outcome"])
    )
    comparison["outcome"] = worse_comparison["outcome"]
    comparison["verdict"] = worse_comparison["verdict"]


def _format_adapt_advice(dataset: ImageDataset) -> str:
    data_argument = shlex.quote(dataset.name) if dataset.source_path else "IMAGES"
    return f"To start from the pretrained model: twinview adapt {data_argument} --out runs/adapted"


def _decode_for_baseline(model: Encoder, baseline_name: str, dataset: ImageDataset) -> DecodedDataset:
    """Decode every image with a baseline's preprocessing. A paired comparison allows none to be skipped."""
    decoded = decode_dataset(model, dataset)
    if len(decoded) < len(dataset):
        skipped_path = min(set(dataset.paths) - set(decoded.images.paths))
        raise TwinviewError(
            f"The baseline {baseline_name} cannot read {skipped_path}: {decoded.skipped[skipped_path]}. "
            f"Remove that image from {dataset.name}."
        )
    return decoded
