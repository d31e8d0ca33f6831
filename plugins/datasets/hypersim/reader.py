"""Read one Hypersim scene as a capture."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import attrs

from core.captures import Capture, Frame
from core.errors import UserError, format_counts
from core.extension import CaptureReader
from core.plugin import hookimpl
from core.records import LabelledViews
from plugins.datasets.hypersim.boundary import is_sealed
from plugins.datasets.hypersim.collection import SceneCollection
from plugins.datasets.hypersim.layout import SCENE_NAME_PATTERN, SPLIT_TABLE
from plugins.datasets.hypersim.writer import write_altered_scene, write_collection


class HypersimReader(CaptureReader):
    """The first usable trajectory of a Hypersim scene that is not sealed."""

    name = "hypersim_scene"
    has_one_lens = True

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Return whether `path` is a scene's directory."""
        has_scene_name = SCENE_NAME_PATTERN.fullmatch(path.resolve().name)
        return bool(has_scene_name and ((path / "_detail").is_dir() or any(path.glob("images/scene_cam_*"))))

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write one scene and the two official tables."""
        return write_collection(directory, {"ai_001_001": ("train", views)}) / "ai_001_001"

    def write_altered(self, capture: Capture, frames: Sequence[Frame], directory: Path) -> Path | None:
        """Write a copy of `capture` in which `frames` have other images, depth and poses."""
        return write_altered_scene(capture, frames, directory)

    def read(self, path: Path) -> Capture:
        """Read a scene, with the tables beside `path` or, for a symbolic link without them, beside its target."""
        has_adjacent_tables = SCENE_NAME_PATTERN.fullmatch(path.name) and (path.parent / SPLIT_TABLE).exists()
        root, scene = path.parent if has_adjacent_tables else path.resolve().parent, path.resolve().name
        collection, skipped = SceneCollection(root), Counter[str]()
        if (listing := collection.listings.get(scene)) is None:
            raise UserError(f"{scene} has no public frame in {root / SPLIT_TABLE}.")
        if is_sealed(root, scene, listing):
            raise UserError(f"{path} is in the sealed holdout, which only `core eval RUN --split holdout` reads.")
        for camera in listing.trajectories:
            if capture := collection.read_capture(scene, camera, None, skipped):
                return attrs.evolve(capture, skipped=skipped)
        raise UserError(f"{path} has no usable frame. Skipped: {format_counts(skipped)}.")


@hookimpl
def scene_state_readers() -> list[type[CaptureReader]]:
    """Register the reader of single scenes."""
    return [HypersimReader]
