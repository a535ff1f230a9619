"""The dict that a command returns, with a short repr, a notebook display and a conversion to pandas."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from twinview.errors import require_extra
from twinview.utils.short_repr import format_short_value

if TYPE_CHECKING:
    from twinview.data.image_dataset import ImageDataset


class CommandResult(dict[str, Any]):
    """The result of a command. It equals the plain dict of its entries, which `dict(result)` prints in full.

    Args:
        command: The name of the command.
        entries: The entries that the command documents.
        images: The dataset that the paths in `entries` refer to, for thumbnails. It is not pickled.
    """

    def __init__(self, command: str, entries: Mapping[str, Any], images: ImageDataset | None = None) -> None:
        super().__init__(entries)
        self._command = command
        self._images = images

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._command, dict(self))

    def __repr__(self) -> str:
        lines = [f" {key!r}: {format_short_value(value)}," for key, value in self.items()]
        return "\n".join([f"{self._command} result {{", *lines, "}"])

    def to_pandas(self, key: str | None = None) -> Any:
        """Convert the result's table to a DataFrame.

        Args:
            key: An entry that is a list of dicts, such as "mistakes". By default, the table is the command's main one,
                with the columns of its CSV file. A result without one gives a single row of its entries.

        Returns:
            A new `pandas.DataFrame`.

        Raises:
            TwinviewError: If pandas is not installed, or `key` is not a table.
        """
        from twinview.reporting.result_tables import build_table, expand_table

        with require_extra("pandas", "`to_pandas`"):
            import pandas
        return pandas.DataFrame(expand_table(build_table(self._command, self, key)))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Give IPython the repr. It would otherwise print every item, as it does for any dict."""
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        from twinview.reporting.result_display import render_result

        return render_result(self._command, self, self._images)


def create_result[Result: Mapping[str, Any]](
    command: str, entries: Result, images: ImageDataset | None = None
) -> Result:
    """Wrap a command's entries in a `CommandResult`, which type checkers still see as the command's TypedDict.

    Args:
        command: The name of the command.
        entries: What the command returns.
        images: The dataset that the paths in `entries` refer to, if any.

    Returns:
        A dict that equals `entries`.
    """
    return cast("Result", CommandResult(command, entries, images))
