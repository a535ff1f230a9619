"""Run-time validation of values against type annotations."""

from functools import cache
from typing import TYPE_CHECKING, Any

from twinview.errors import TwinviewError, format_parameter

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def validate_argument(name: str, value: Any, expected_type: Any) -> Any:
    """Validate a user-supplied value, converting it where that is lossless (such as `"3"` to `3`).

    Args:
        name: The parameter's name, for the error message.
        value: The value that the caller passed.
        expected_type: A type annotation, which may carry `annotated_types` constraints.

    Returns:
        `value` as an instance of `expected_type`.

    Raises:
        TwinviewError: If `value` has another type, violates a constraint, or is not finite.
    """
    from pydantic import ValidationError

    try:
        return get_type_adapter(expected_type).validate_python(value)
    except ValidationError as error:
        requirement = error.errors()[0]["msg"].replace("Input should", "must")
        raise TwinviewError(f"{format_parameter(name)} {requirement}; got {value!r}.") from None


@cache
def get_type_adapter(expected_type: Any) -> TypeAdapter[Any]:
    """Get the cached pydantic validator of a type.

    Args:
        expected_type: A type annotation. Unless it is a class with fields, NaN and infinity are rejected.

    Returns:
        An adapter that validates Python values and JSON against `expected_type`.
    """
    # pydantic is imported on first use, because `--help` needs the config schema but validates nothing.
    from pydantic import ConfigDict, TypeAdapter

    if isinstance(expected_type, type) and hasattr(expected_type, "__annotations__"):
        return TypeAdapter(expected_type)  # pydantic accepts no `config` for a dataclass or a TypedDict.
    return TypeAdapter(expected_type, config=ConfigDict(allow_inf_nan=False))
