"""The exceptions that twinview raises for bad input, and helpers that format their messages."""

import os
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

MAX_SUGGESTION_COUNT = 3  # The corrections offered for a misspelled name. This is the default of `difflib`.


class TwinviewError(ValueError):
    """An error that the user can correct. Its message names the cause and the fix.

    Attributes:
        should_report: In distributed training, whether this process prints the error. If None, the first process
            of each node prints it.
    """

    should_report: bool | None = None


class DivergenceError(TwinviewError):
    """The loss or the weights became NaN or infinite during training."""


@dataclass
class _ParameterSyntax:
    """How the caller spells parameters. `positional_names` is None in a Python call."""

    positional_names: Collection[str] | None = None


# Not a ContextVar: the threads that decode images would not inherit its value.
_parameter_syntax = _ParameterSyntax()


@contextmanager
def use_command_line_syntax(positional_names: Collection[str] = ()) -> Iterator[None]:
    """Make `format_parameter` spell parameters as command-line arguments within the block.

    Args:
        positional_names: The parameters that the command takes by position. Its help shows them in upper case.
    """
    previous_names = _parameter_syntax.positional_names
    _parameter_syntax.positional_names = positional_names
    try:
        yield
    finally:
        _parameter_syntax.positional_names = previous_names


def format_parameter(name: str, value: object = ...) -> str:
    """Format a parameter for a message, as the caller spells it.

    Args:
        name: The parameter's name in Python, such as "batch_size".
        value: The value to show, if any.

    Returns:
        Text such as `batch_size=0` in a Python call, or `--batch-size 0` on the command line.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if _parameter_syntax.positional_names is not None:
        return _format_command_line_argument(name, value, is_positional=name in _parameter_syntax.positional_names)
    if value is ...:
        return f"`{name}`"
    return f"{name}={value!r}"


def _format_command_line_argument(name: str, value: object, is_positional: bool) -> str:
    flag_name = name.replace("_", "-")
    if value is False:
        return f"--no-{flag_name}"
    argument = name.upper() if is_positional else f"--{flag_name}"
    if value is ... or value is None or value is True:
        return argument
    values = value if isinstance(value, list | tuple) else [value]
    return f"{argument} {shlex.join(map(str, values))}"


def format_suggestions(name: str, known_names: Iterable[str]) -> str:
    """Format a sentence that suggests corrections for a misspelled name.

    Args:
        name: The name that was not recognized.
        known_names: The valid names.

    Returns:
        The sentence with a leading space, or an empty string if no valid name is similar.
    """
    matches = get_close_matches(name, list(known_names), n=MAX_SUGGESTION_COUNT)
    if not matches:
        return ""
    return f" Did you mean {' or '.join(matches)}?"


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the import of an optional dependency.

    Args:
        extra: The name of the package extra that installs the dependency.
        feature: What needs the dependency, as the subject of a sentence.

    Raises:
        TwinviewError: If the block raises ImportError.
    """
    try:
        yield
    except ImportError as error:
        raise TwinviewError(
            f'{feature} requires the "{extra}" extra. Run `pip install ".[{extra}]"` in the twinview source directory.'
        ) from error
