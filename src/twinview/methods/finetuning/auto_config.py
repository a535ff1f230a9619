"""The default recipe for supervised training, by the number of labels."""

from twinview.config.layers import ConfigLayer, has_length
from twinview.config.presets import OPTIMIZER_DEFAULTS
from twinview.config.types import TaskName
from twinview.errors import format_parameter
from twinview.models.encoder import Encoder
from twinview.utils.text import format_count

# With fewer labels per class, training the backbone tends to be less accurate than the probe on frozen features.
MIN_LABELS_PER_CLASS_TO_TUNE = 50
BATCH_SIZE = 64  # The default lengths below are epochs at this batch size, whichever one the user sets.

# Random weights need more epochs than pretrained ones, and a minimum step count if an epoch has only a few steps.
SCRATCH_EPOCHS = 30
MIN_SCRATCH_STEPS = 1000
# Fine-tuning starts at the probe's solution, so it is shorter. The maximum bounds the time on large datasets.
TUNING_EPOCHS = 20
MIN_TUNING_STEPS = 50
MAX_TUNING_STEPS = 5000
# More labels justify larger changes to the weights, so above this count the learning rate grows with the square root
# of the label count, up to the maximum factor.
BASE_LR_LABEL_COUNT = 500
MAX_LR_FACTOR = 10


def select_scratch_config(template: Encoder, label_count: int, explicit_layer: ConfigLayer) -> tuple[ConfigLayer, str]:
    """Select the defaults for training from random weights.

    Args:
        template: A model with the architecture to train.
        label_count: The number of labeled training images.
        explicit_layer: The values that the user set. They override the result.

    Returns:
        The defaults, and the reason for them as sentences to log.
    """
    optimizer = "muon" if template.builder.has_batch_norm else "adamw"
    layer = _create_base_layer(label_count) | OPTIMIZER_DEFAULTS[optimizer]
    layer |= ConfigLayer(crop_min=0.3, color_strength=0.5, refit_bn=True)
    reason = "Training from scratch, with random initial weights and only the labeled images."
    step_count = max(MIN_SCRATCH_STEPS, SCRATCH_EPOCHS * label_count // BATCH_SIZE)
    return _add_default_length(layer, reason, step_count, label_count, explicit_layer)


def select_tuning_config(
    source: Encoder,
    label_count: int,
    class_count: int,
    explicit_layer: ConfigLayer,
    has_recall_target: bool = False,
    task_name: TaskName = "single-label",
) -> tuple[ConfigLayer, str]:
    """Select the defaults for training from a pretrained model, which may be to keep the probe and take no step.

    Args:
        source: The pretrained model.
        label_count: The number of labeled training images.
        class_count: The number of classes.
        explicit_layer: The values that the user set. A length or a learning rate always enables fine-tuning.
        has_recall_target: Whether the classifier gets a decision threshold.
        task_name: Whether a label is a class, a set of tags or a value.

    Returns:
        The defaults, and the reason for them as sentences to log.
    """
    lr_factor = min(MAX_LR_FACTOR, max(1, label_count / BASE_LR_LABEL_COUNT) ** 0.5)
    learning_rate = source.builder.get_finetune_lr(source.spec) * lr_factor
    layer = _create_base_layer(label_count) | OPTIMIZER_DEFAULTS["adamw"]
    layer |= ConfigLayer(lr=learning_rate, weight_decay=0.0, freeze="bn", crop_min=0.7)

    is_tuning_requested = has_length(explicit_layer) or "lr" in explicit_layer
    reason_to_freeze = _find_reason_to_freeze(source, label_count, class_count, has_recall_target, task_name)
    if reason_to_freeze and not is_tuning_requested:
        reason = (
            f"Keeping the linear probe on frozen features: {reason_to_freeze}. "
            f"Set {format_parameter('steps')}, {format_parameter('epochs')} or {format_parameter('time')} to "
            "fine-tune the backbone."
        )
        return layer | ConfigLayer(steps=0, freeze="backbone"), reason
    reason = "Fine-tuning from the linear probe's solution, with frozen batch norm statistics and a low learning rate."
    step_count = min(max(MIN_TUNING_STEPS, TUNING_EPOCHS * label_count // BATCH_SIZE), MAX_TUNING_STEPS)
    return _add_default_length(layer, reason, step_count, label_count, explicit_layer)


def _create_base_layer(label_count: int) -> ConfigLayer:
    """Create the values that both cases share: one mildly augmented view, and a trapezoidal schedule."""
    return ConfigLayer(
        views=1,
        color_strength=0.25,
        grey=0.0,
        blur=0.0,
        schedule="trapezoid",
        warmup_share=0.1,
        batch_size=max(2, min(BATCH_SIZE, label_count)),
    )


def _find_reason_to_freeze(
    source: Encoder, label_count: int, class_count: int, has_recall_target: bool, task_name: TaskName
) -> str | None:
    if source.spec.has_adapter:
        return "the adapter was fitted to the backbone's current weights"
    if task_name != "single-label":
        return f"only the probe has the out-of-fold predictions that calibrate a {task_name} model"
    if label_count < MIN_LABELS_PER_CLASS_TO_TUNE * class_count:
        return f"with fewer than {MIN_LABELS_PER_CLASS_TO_TUNE} labels per class, fine-tuning tends to lower accuracy"
    if has_recall_target:
        return f"only the probe has the out-of-fold predictions for {format_parameter('target_recall')}"
    return None


def _add_default_length(
    layer: ConfigLayer, reason: str, step_count: int, label_count: int, explicit_layer: ConfigLayer
) -> tuple[ConfigLayer, str]:
    """Add `step_count` to the layer and to its reason, unless the user set a length."""
    if has_length(explicit_layer):
        return layer, reason
    length_text = f"{format_count(step_count, 'step')} for {format_count(label_count, 'label')}"
    return layer | ConfigLayer(steps=step_count), f"{reason} The default length is {length_text}."
