"""The documented import path of `Encoder` under the name `Model`."""

from twinview.models.encoder import Encoder as Model

__all__ = ["Model"]
