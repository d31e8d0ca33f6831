"""The interface of a capture format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from core.captures import Capture, Frame
from core.plugin import Plugin
from core.records import LabelledViews


class CaptureReader(Plugin, ABC):
    """Reads one format of posed images, and converts it to the conventions of `Cameras`."""

    kind = "reader"
    # The format stores one lens for a whole capture, so `write_example` is given views that share one.
    has_one_lens: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def recognises(cls, path: Path) -> bool:
        """Return whether the file or directory `path` is one capture in this format."""

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews, /) -> Path | None:
        """Write `views` in this format into the empty `directory`, and return the path for `core check` to read."""
        return None

    def write_altered(self, capture: Capture, frames: Sequence[Frame], directory: Path, /) -> Path | None:
        """Copy `capture` into `directory` with new images, depth and poses for `frames`, and return its path.

        The audit uses the copy to test that no target reaches the state.
        """
        return None

    @abstractmethod
    def read(self, path: Path) -> Capture:
        """List the frames of the capture at `path` without decoding their images."""
