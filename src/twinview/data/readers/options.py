"""The options that say how a source is read."""

from dataclasses import dataclass, field

from twinview.data.readers.columns import ColumnSelection
from twinview.data.storage.locations import Location
from twinview.utils.typing import PathLike


@dataclass(frozen=True)
class ReadOptions:
    """What the user passed next to a source.

    Attributes:
        columns: The columns that the user named.
        annotations: The box annotations, or None.
        fps: The number of frames to read from each second of a video, or None.
    """

    columns: ColumnSelection = field(default_factory=ColumnSelection)
    annotations: PathLike | Location | None = None
    fps: float | None = None


DEFAULT_READ_OPTIONS = ReadOptions()
