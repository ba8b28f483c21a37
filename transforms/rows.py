"""Where plug-ins find `Ragged`."""

from prebatch.writer.rows import Ragged

__all__ = ["Ragged"]
