"""Read one RealEstate10K or ACID clip as a capture."""

from pathlib import Path

import numpy as np

from core.captures import Capture
from core.extension import CaptureReader
from core.io import to_pil_image
from core.plugin import hookimpl
from core.records import LabelledViews, Views
from plugins.datasets.realestate.clips import CAMERA_VALUE_COUNT, CONVENTION, read_text_clip

# Enough to cover a video URL and one camera line.
HEADER_BYTE_COUNT = 2048


def write_text_clip(path: Path, views: Views) -> Path:
    """Write a camera file, and its images in a directory of the same name."""
    cameras, lines = views.cameras.resized(1, 1), [f"https://example.com/{path.stem}"]
    path.with_suffix("").mkdir(parents=True)
    for number, image in enumerate(views.images[0]):
        to_pil_image(image).save(path.with_suffix("") / f"{number}.png")
        intrinsics = cameras.intrinsics[0, number, [0, 1, 0, 1], [0, 1, 2, 2]].tolist()
        pose = CONVENTION.write(cameras.camera_to_world[0, number].numpy())[:3]
        lines.append(" ".join(map(str, [number, *intrinsics, 0, 0, *np.ravel(pose)])))
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


class ClipReader(CaptureReader):
    """A RealEstate10K or ACID camera file, with its frames."""

    name = "realestate_clip"

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Return whether `path` is a text file that starts with a video URL or a camera line."""
        if path.suffix.lower() != ".txt" or not path.is_file():
            return False
        with path.open("rb") as file:
            lines = [line.split() for line in file.read(HEADER_BYTE_COUNT).splitlines() if line.strip()][:2]
        return any(b"://" in tokens[0] or len(tokens) == 1 + CAMERA_VALUE_COUNT for tokens in lines)

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write one clip."""
        return write_text_clip(directory / "clip.txt", views.views)

    def read(self, path: Path) -> Capture:
        """Read a clip without the protocol's center crop."""
        return read_text_clip(path).to_capture(center_crop=False)


@hookimpl
def scene_state_readers() -> list[type[CaptureReader]]:
    """Register the reader of single clips."""
    return [ClipReader]
