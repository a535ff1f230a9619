"""The conversion from the output of a regression head to the unit of the labels."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from twinview.utils.typing import Array

INTERVAL_COVERAGE = 0.9  # The fraction of new images whose true value is expected between `lower` and `upper`.


@dataclass(frozen=True)
class ValueMapping:
    """A non-decreasing, piecewise linear function that is constant beyond its first and last knot, like `np.interp`.

    The head's output has about unit variance whatever the unit of the labels, so float32 weights lose no precision,
    and a skewed or discrete distribution of values needs no nonlinear layer.

    Attributes:
        outputs: The head's output at each knot, strictly increasing. There are at least two.
        values: The value at each knot, in the unit of the labels.
        interval_radius: The distance from an output to the two outputs that map to the bounds of its interval.
    """

    outputs: list[float]
    values: list[float]
    interval_radius: float

    def apply(self, outputs: Tensor) -> Tensor:
        """Map head outputs to values, with operations that can be exported.

        Args:
            outputs: Shape (N,).

        Returns:
            Values of shape (N,), in the dtype of `outputs`.
        """
        knot_outputs = outputs.new_tensor(self.outputs)
        knot_values = outputs.new_tensor(self.values)
        # ONNX has no equivalent of `torch.bucketize`.
        segments = (outputs[:, None] >= knot_outputs[1:-1]).sum(1)
        start_outputs = knot_outputs[segments]
        start_values = knot_values[segments]
        fractions = ((outputs - start_outputs) / (knot_outputs[segments + 1] - start_outputs)).clamp(0, 1)
        return start_values + fractions * (knot_values[segments + 1] - start_values)

    def find_output_ranges(self, values: Array) -> tuple[Array, Array]:
        """Invert the mapping. Where it is constant, a whole range of outputs maps to one value.

        Args:
            values: Shape (N,), from the first to the last of `self.values`.

        Returns:
            The lowest and the highest output that maps to each value, each of shape (N,). They may be infinite.
        """
        knot_values = np.array(self.values)
        first_indices = np.searchsorted(knot_values, values, side="left")
        last_indices = np.searchsorted(knot_values, values, side="right") - 1
        is_knot = first_indices <= last_indices
        outputs = np.interp(values, knot_values, self.outputs)
        return (
            np.where(is_knot, np.array([-np.inf, *self.outputs[1:]])[first_indices], outputs),
            np.where(is_knot, np.array([*self.outputs[:-1], np.inf])[last_indices], outputs),
        )
