"""The lines of an export's usage code that convert a head's output to a prediction and print it, for each task."""

from collections.abc import Callable
from typing import NamedTuple

from twinview.config.types import TaskName
from twinview.models.config import ModelConfig


class TaskCode(NamedTuple):
    """Restates one task's `decode_outputs` as text.

    Attributes:
        description: What the head's output is, for a model card.
        probability_lines: Compute `probabilities`, which only an export that includes its preprocessing returns.
        format_decoding: Returns the lines that compute the other decoded outputs, for a format that holds only weights.
        format_printing: Returns the line that prints the prediction, given code that evaluates to the class names.
    """

    description: str
    probability_lines: list[str]
    format_decoding: Callable[[ModelConfig], list[str]]
    format_printing: Callable[[ModelConfig, str], str]


def _format_class_decoding(config: ModelConfig) -> list[str]:
    threshold = config.decision_threshold
    if threshold is None:
        return []
    positive_index = config.classes.index(threshold.positive_class)
    return [
        "# The decision threshold:",
        f"is_positive = probabilities[:, {positive_index}] >= {float(threshold.probability)!r}",
        f"other_index = logits.index_fill(1, torch.tensor({positive_index}), -torch.inf).argmax(1)",
        f"class_index = torch.where(is_positive, {positive_index}, other_index)",
    ]


def _format_class_printing(config: ModelConfig, classes_expression: str) -> str:
    index_expression = "logits.argmax()" if config.decision_threshold is None else "class_index[0]"
    return f"print({classes_expression}[{index_expression}])"


def _format_value_decoding(config: ModelConfig) -> list[str]:
    mapping = config.value_mapping
    assert mapping is not None
    radius = float(mapping.interval_radius)
    return [
        f"knots = {list(map(float, mapping.outputs))}, {list(map(float, mapping.values))}",
        f"value, lower, upper = np.interp(head_output.numpy() + [0, {-radius!r}, {radius!r}], *knots).T",
    ]


TASK_CODE: dict[TaskName, TaskCode] = {
    "single-label": TaskCode(
        "the logits of the classes in `config.json`",
        ["probabilities = logits.softmax(1)"],
        _format_class_decoding,
        _format_class_printing,
    ),
    "multi-label": TaskCode(
        "one logit for each tag in `config.json`, whose sigmoid is the probability of that tag",
        ["probabilities = logits.sigmoid()"],
        lambda _: ["has_tag = logits >= 0"],
        lambda _, tags: f"print([tag for tag, is_present in zip({tags}, has_tag[0]) if is_present])",
    ),
    "regression": TaskCode(
        "one number, which `value_mapping` in `config.json` converts to a value and its 90% interval",
        [],
        _format_value_decoding,
        lambda *_: 'print(f"{value[0]:.6g} ({lower[0]:.6g} to {upper[0]:.6g})")',
    ),
}
