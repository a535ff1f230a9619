"""Type aliases for paths and NumPy arrays."""

import os
from typing import Any, BinaryIO, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

PathLike = str | os.PathLike[str]

Array = NDArray[Any]
FloatArray = NDArray[np.float32]
IntArray = NDArray[np.integer[Any]]
HashArray = NDArray[np.uint64]  # 64-bit hashes of image content or of names.


class ReadablePath(Protocol):
    """A `Path`, or a location with the same methods that is in an archive or at a URL."""

    def open(self, mode: Literal["rb"], /) -> BinaryIO:
        """Open the file as a seekable binary stream."""

    def read_bytes(self) -> bytes:
        """Read the whole file."""
