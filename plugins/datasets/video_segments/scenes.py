"""Reads one scene's files. Cameras are looked up by frame index, so targets and context share a world frame."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import attrs
import numpy as np
import torch
from attrs.validators import ge, gt, lt, optional
from PIL import Image, ImageOps

from core.captures import Capture, Frame, Lens, fit_lens_to_image, open_image, read_image_size, read_map, to_rgb
from core.errors import UserError
from core.records import Cameras, VideoFrames, Views
from core.retrieval import LatentLayout, read_unreal_rt, rt_to_poses

FRAMES, POSES, LABELS, DEPTH, DYNAMIC = "frames", "jsons", "overlap_labels", "depth", "dynamic_masks"


@attrs.frozen(kw_only=True)
class SegmentsConfig:
    """The camera parameters that the files omit, and the sampling of windows from segments."""

    horizontal_degrees: float = attrs.field(default=52.67, validator=[gt(0), lt(180)])
    units_per_metre: float = attrs.field(default=100.0, validator=gt(0))
    # The order of a pose's angles. It is needed only if the cameras pitch or roll.
    angles: Literal["roll_pitch_yaw", "pitch_roll_yaw"] | None = None
    # The frame interval between targets. By default they are evenly spaced over the segment.
    stride: int | None = attrs.field(default=None, validator=optional(ge(1)))
    # Whether to read `latents/`, which then fixes the context and target frames.
    cached_latents: bool = False
    # Of every `hold_out_every` scenes, one is for validation and one for test.
    hold_out_every: int = attrs.field(default=10, validator=ge(3))


class Scene:
    """Reads frames at any size, scaled to cover it and cropped about the center."""

    def __init__(self, root: Path, name: str, first_frame: int, config: SegmentsConfig) -> None:
        self.root, self.name, self.config = root, name, config
        self.pose_file = root / POSES / f"{name}.json"
        rt = read_unreal_rt(self.pose_file, angles=config.angles)
        self.poses = rt_to_poses(rt, axes="unreal", units_per_metre=config.units_per_metre)
        # Every file of the scene must have the aspect ratio of this one.
        height, width = read_image_size(first_path := self._get_path(FRAMES, first_frame, ".png"))
        focal = width / 2 / math.tan(math.radians(config.horizontal_degrees) / 2)
        try:
            self._lens = Lens(np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]]), height, width)
        except ValueError as error:
            raise UserError(f"{first_path} cannot span {config.horizontal_degrees} degrees: {error}") from None

    def get_cameras(self, frames: Sequence[int], size: tuple[int, int]) -> Cameras:
        """Return the cameras of the cropped frames."""
        if max(frames) >= len(self.poses):
            raise UserError(
                f"A segment reaches frame {max(frames)}, but {self.pose_file} has {len(self.poses)} poses."
            )
        cropped_width = min(self._lens.width, self._lens.height * size[1] / size[0])
        degrees = 2 * math.degrees(math.atan(cropped_width / 2 / self._lens.intrinsics[0, 0]))
        return LatentLayout(spatial=1).cameras(self.poses[None, list(frames)], *size, horizontal_degrees=degrees)

    def read_frames(self, frames: Sequence[int], size: tuple[int, int]) -> VideoFrames:
        """Decode frames, with depth and dynamic masks if the data set has those directories."""
        images = torch.from_numpy(np.stack([self._read_image(frame, size) for frame in frames])).movedim(-1, 1)
        depth, dynamic = (
            self._read_maps(DEPTH, ".npy", frames, size),
            self._read_maps(DYNAMIC, ".png", frames, size),
        )
        views = Views(images[None].contiguous() / 255, self.get_cameras(frames, size))
        return VideoFrames(views, depth, None if dynamic is None else dynamic > 0)

    def build_capture(self, frames: Sequence[int]) -> Capture:
        """Return the uncropped `frames` as a capture, on which `core data check` validates the poses."""
        poses = self.get_cameras(frames, (self._lens.height, self._lens.width)).camera_to_world[0].numpy()
        capture_frames = (
            Frame(frame, f"{frame:04d}", pose, self._lens, self._get_path(FRAMES, frame, ".png"))
            for frame, pose in zip(frames, poses, strict=True)
        )
        return Capture(self.pose_file, tuple(capture_frames), metric=True)

    def _get_path(self, directory: str, frame: int, suffix: str) -> Path:
        return self.root / directory / self.name / f"{frame:04d}{suffix}"

    def _read_image(self, frame: int, size: tuple[int, int]) -> np.ndarray:
        with open_image(path := self._get_path(FRAMES, frame, ".png")) as image:
            rgb_image = to_rgb(fit_lens_to_image(image, self._lens, path))
            return np.asarray(ImageOps.fit(rgb_image, size[::-1], Image.Resampling.BILINEAR))

    def _read_maps(
        self, directory: str, suffix: str, frames: Sequence[int], size: tuple[int, int]
    ) -> torch.Tensor | None:
        """Return zeros, meaning invalid depth or no moving objects, for a frame without a file."""
        if not (self.root / directory).is_dir():
            return None
        maps = np.zeros((1, len(frames), *size), np.float32)
        for index, frame in enumerate(frames):
            if (path := self._get_path(directory, frame, suffix)).exists():
                full_map = Image.fromarray(read_map(path, self._lens, (self._lens.height, self._lens.width)))
                maps[0, index] = np.asarray(ImageOps.fit(full_map, size[::-1], Image.Resampling.NEAREST))
        return torch.from_numpy(maps)
