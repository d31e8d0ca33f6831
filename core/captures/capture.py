"""A list of posed frames, and its conversion to tensor records of one image size."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import attrs
import numpy as np
import torch

from core.captures.conventions import Convention
from core.captures.frame import Frame
from core.captures.masks import MaskedImage
from core.errors import UserError
from core.records import Cameras, LabelledViews, Views

MAX_FRAMES = 100_000
# Causes of `ExcludedFrame`. A lost pose is absent, zero or not finite; an invalid one is not a rigid transform.
MISSING_IMAGE, LOST_POSE, INVALID_POSE = "no image file", "lost pose", "invalid pose"


@attrs.frozen
class ExcludedFrame:
    """A frame that is left out. `cause` is a short category to count by, and `detail` gives the values."""

    name: str
    cause: str
    detail: str = ""
    # `Frame.number`, if the frame has one.
    number: int | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.cause}{': ' * bool(self.detail)}{self.detail})"


@attrs.frozen(eq=False)
class Capture:
    """The usable frames of the capture at `path`, and what its reader left out."""

    path: Path
    frames: tuple[Frame, ...]
    # The names of frames whose image file does not exist.
    absent: tuple[str, ...] = ()
    # The format defines its poses to be in meters.
    metric: bool = False
    # Counts, by cause, of what was left out and is named in neither `absent` nor `excluded`.
    skipped: Mapping[str, int] = attrs.field(factory=dict)
    # The convention under which the stored matrices were read.
    convention: Convention = attrs.field(factory=Convention)
    excluded: tuple[ExcludedFrame, ...] = ()

    def __attrs_post_init__(self) -> None:
        if self.frames:
            return
        if self.excluded and not self.absent:
            raise UserError(f"No frame of {self.path} can be used. The first is {self.excluded[0]}.")
        example = f", such as {self.absent[0]}," if self.absent else ""
        raise UserError(f"None of the {len(self.absent)} images that {self.path} lists{example} exists.")

    @property
    def training_frames(self) -> tuple[Frame, ...]:
        """The frames of the declared training list, or all frames if the capture declares no splits."""
        frames = tuple(frame for frame in self.frames if frame.splits is None or "train" in frame.splits)
        if not frames:
            raise UserError(f"The training list of {self.path} names no usable frame.")
        return frames

    def list_excluded_frames(self) -> tuple[ExcludedFrame, ...]:
        """Return `excluded`, followed by an entry for each name in `absent`."""
        return (*self.excluded, *(ExcludedFrame(name, MISSING_IMAGE) for name in self.absent))

    def reinterpret_poses(self, convention: Convention) -> Self:
        """Return the capture with its stored matrices read under `convention`, in the same world frame."""
        poses = convention.read(self.convention.write(stack_poses(self.frames)))
        frames = (attrs.evolve(frame, camera_to_world=pose) for frame, pose in zip(self.frames, poses, strict=True))
        return attrs.evolve(self, frames=tuple(frames), convention=convention)


def require_mostly_valid_poses(capture: Capture) -> Capture:
    """Return `capture`, unless most of its poses are invalid: then the exporter is at fault, and not one frame."""
    invalid = [frame for frame in capture.excluded if frame.cause == INVALID_POSE]
    if len(invalid) > len(capture.frames):
        raise UserError(f"Most poses of {capture.path} are invalid. The first is {invalid[0]}.")
    return capture


def validate_frame_count(path: Path, count: int) -> None:
    """Refuse the file `path` if its frame `count` exceeds `MAX_FRAMES`."""
    if count > MAX_FRAMES:
        raise UserError(f"{path} lists {count:,} frames, and the limit is {MAX_FRAMES:,}.")


def get_natural_sort_key(name: str) -> str:
    """Return a key under which `frame2` precedes `frame10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def sort_frames_by_name(frames: Iterable[Frame]) -> list[Frame]:
    """Sort `frames` by name, comparing runs of digits as numbers."""
    return sorted(frames, key=lambda frame: get_natural_sort_key(frame.name))


def stack_poses(frames: Iterable[Frame]) -> np.ndarray:
    """Return the camera-to-world matrices of `frames` as one (frame, 4, 4) array."""
    return np.stack([frame.camera_to_world for frame in frames])


def frame_cameras(frames: Sequence[Frame], size: tuple[int, int]) -> Cameras:
    """Return the pinhole cameras of `frames` for images of `size` (height, width), with batch size 1."""
    intrinsics = np.stack([frame.get_intrinsics(size) for frame in frames])
    return Cameras(torch.from_numpy(stack_poses(frames))[None], torch.from_numpy(intrinsics)[None], *size)


Decoder = Callable[[Frame, tuple[int, int]], MaskedImage]


def decode_frame(frame: Frame, size: tuple[int, int]) -> MaskedImage:
    """Read the image of `frame` at `size`, without caching."""
    return frame.read_masked_image(size)


def load_masked_views(
    frames: Sequence[Frame], size: tuple[int, int], decoder: Decoder = decode_frame
) -> LabelledViews:
    """Decode the images and masks of `frames` at `size` (height, width). No depth file is read."""
    rgb, valid_masks = zip(*(decoder(frame, size) for frame in frames), strict=True)
    views = Views(to_channels_first(rgb), frame_cameras(frames, size))
    return LabelledViews(views, mask=torch.from_numpy(np.stack(valid_masks))[None])


def load_views(frames: Sequence[Frame], size: tuple[int, int], decoder: Decoder = decode_frame) -> Views:
    """Decode the images of `frames`, resized to `size` (height, width), with masked pixels overwritten."""
    return load_masked_views(frames, size, decoder).views


def load_labelled_views(
    frames: Sequence[Frame], size: tuple[int, int], decoder: Decoder = decode_frame
) -> LabelledViews:
    """Decode the images of `frames` with their depth, normals and masks, resized to `size` (height, width)."""
    depth, label_masks, normals = zip(*(frame.read_labels(size) for frame in frames), strict=True)
    masked = load_masked_views(frames, size, decoder)
    return LabelledViews(
        masked.views,
        torch.from_numpy(np.stack(depth))[None],
        None if normals[0] is None else to_channels_first(normals),
        masked.valid_mask & torch.from_numpy(np.stack(label_masks))[None],
    )


def to_channels_first(images: Sequence[np.ndarray]) -> torch.Tensor:
    """Stack (height, width, channel) `images` into one (1, view, channel, height, width) tensor."""
    return torch.from_numpy(np.stack(images)).movedim(-1, 1)[None].contiguous()
