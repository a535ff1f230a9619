import numpy as np
import pytest

from twinview import TwinviewError
from twinview.exporters import decision_checks


def test_count_changed_decisions_accepts_only_those_that_the_outputs_imply():
    actual = np.array([True, False])
    expected = np.array([False, False])
    assert decision_checks._count_changed_decisions("label", actual, actual, expected) == 1
    with pytest.raises(TwinviewError, match="label contradicts its other outputs for 1 of 2 files"):
        decision_checks._count_changed_decisions("label", actual, expected, expected)
