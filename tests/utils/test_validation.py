import pytest

from twinview import TwinviewError
from twinview.config.types import PositiveFloat, PositiveInt
from twinview.errors import use_command_line_syntax
from twinview.utils.validation import validate_argument


def test_validate_argument_converts_text_to_expected_type():
    assert validate_argument("count", "3", PositiveInt) == 3


def test_validate_argument_names_parameter_and_value():
    with pytest.raises(TwinviewError, match=r"`batch_size` must be greater than or equal to 1; got 0\."):
        validate_argument("batch_size", 0, PositiveInt)


def test_validate_argument_names_flag_on_command_line():
    with use_command_line_syntax(), pytest.raises(TwinviewError, match="--batch-size must be"):
        validate_argument("batch_size", 0, PositiveInt)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_validate_argument_rejects_non_finite_number(value):
    with pytest.raises(TwinviewError, match="must be a finite number"):
        validate_argument("temperature", value, PositiveFloat)
