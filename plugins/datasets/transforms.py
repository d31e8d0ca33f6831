"""The reader for transforms.json captures."""

from collections.abc import Sequence
from pathlib import Path

from core.captures import Capture, Frame, read_capture, write_altered_capture, write_capture
from core.extension import CaptureReader
from core.plugin import hookimpl
from core.records import LabelledViews

FILE_NAMES = ("transforms.json", "transforms_train.json")


def _find_json_file(path: Path) -> Path | None:
    candidates = [path / name for name in FILE_NAMES] if path.is_dir() else [path]
    return next((file for file in candidates if file.suffix.lower() == ".json" and file.is_file()), None)


class TransformsReader(CaptureReader):
    """transforms.json, in its nerfstudio, instant-ngp and Blender forms."""

    name = "transforms"

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Return whether `path` is a JSON file, or a directory that contains one of `FILE_NAMES`."""
        return _find_json_file(path) is not None

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write the nerfstudio form."""
        return write_capture(directory, views)

    def write_altered(self, capture: Capture, frames: Sequence[Frame], directory: Path) -> Path | None:
        """Write a new JSON file that refers to the unaltered images at their original paths."""
        return write_altered_capture(capture, frames, directory)

    def read(self, path: Path) -> Capture:
        """List the frames in file order."""
        return read_capture(_find_json_file(path) or path)


@hookimpl
def scene_state_readers() -> list[type[CaptureReader]]:
    """Register the reader."""
    return [TransformsReader]
