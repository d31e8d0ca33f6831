"""Brings views of different orientations and aspect ratios to one image size without stretching them."""

import math
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from core.captures.capture import stack_poses, to_channels_first
from core.captures.frame import Frame, Labels
from core.captures.loading import FrameImage
from core.captures.masks import MaskedImage, fill_masked_pixels, resize_array, resize_mask
from core.captures.selection import compute_embedding_distances, embed_poses
from core.records import Cameras, Views

# Aspect ratios within this factor are treated as equal.
ASPECT_TOLERANCE = 1.03
# A view is rotated if its roll, relative to its neighbor, is within this angle of a multiple of 90 degrees.
MAX_RESIDUAL_ROLL = math.radians(30)
# Camera coordinates after one counterclockwise quarter turn of the image.
QUARTER_TURN = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])


@attrs.frozen
class Alignment:
    """Rotates an image counterclockwise by `quarter_turns`, then centers it on a canvas by padding or cropping.

    `extent` is the rotated image's (height, width) as fractions of the canvas's.
    """

    quarter_turns: int = 0
    extent: tuple[float, float] = (1.0, 1.0)

    @classmethod
    def for_source_views(cls, frames: Sequence[Frame]) -> list[Self]:
        """Give `frames` the roll of their neighbors and about the focal length of `frames[0]`, as stereo needs."""
        focal_length = frames[0].lens.intrinsics[0, 0]
        return [
            cls._fit(frame, frames[0], turns, focal_length / frame.lens.intrinsics[0, 0])
            for frame, turns in zip(frames, _estimate_quarter_turns(stack_poses(frames)), strict=True)
        ]

    @classmethod
    def for_target_view(cls, frame: Frame, reference: Frame) -> Self:
        """Match the orientation, portrait or landscape, of `reference`, and keep every pixel."""
        lens, reference_lens = frame.lens, reference.lens
        is_transposed = (lens.width - lens.height) * (reference_lens.width - reference_lens.height) < 0
        return cls._fit(frame, reference, int(is_transposed), 0)

    @classmethod
    def _fit(cls, frame: Frame, reference: Frame, turns: int, scale: float) -> Self:
        # A rotated skew would make the intrinsics lower triangular.
        turns = 0 if turns % 2 and frame.lens.intrinsics[0, 1] else turns
        height, width = _rotate_size((frame.lens.height, frame.lens.width), turns)
        extent = height / reference.lens.height, width / reference.lens.width
        if max(extent) < ASPECT_TOLERANCE * min(extent):
            return cls(turns)
        scale = min(max(scale, 1 / max(extent)), 1 / min(extent))
        return cls(turns, (extent[0] * scale, extent[1] * scale))

    def get_source_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the size that the unrotated image must have for a canvas of `size`."""
        height, width = (max(round(side * fraction), 1) for side, fraction in zip(size, self.extent, strict=True))
        return _rotate_size((height, width), self.quarter_turns)

    def transform_array(self, array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Place `array`, which has the source size, on a canvas of `size` that is 0 elsewhere."""
        rotated = np.rot90(array, self.quarter_turns)
        canvas = np.zeros((*size, *array.shape[2:]), array.dtype)
        top, left = self._get_offset(size)
        visible = rotated[max(-top, 0) :, max(-left, 0) :][: size[0], : size[1]]
        canvas[max(top, 0) :, max(left, 0) :][: visible.shape[0], : visible.shape[1]] = visible
        return canvas

    def transform_image(self, image: MaskedImage, size: tuple[int, int]) -> MaskedImage:
        """Place `image`, which has the source size, on a canvas of `size`, and mask the padding."""
        rgb, valid_mask = (self.transform_array(array, size) for array in image)
        return MaskedImage(fill_masked_pixels(rgb, valid_mask), valid_mask)

    def transform_pose(self, camera_to_world: np.ndarray) -> np.ndarray:
        """Return the pose of the rotated image."""
        pose = camera_to_world.copy()
        pose[:3, :3] = pose[:3, :3] @ np.linalg.matrix_power(QUARTER_TURN.T, self.quarter_turns)
        return pose

    def transform_intrinsics(self, frame: Frame, size: tuple[int, int]) -> np.ndarray:
        """Return the intrinsics of `frame` on a canvas of `size`."""
        height, width = self.get_source_size(size)
        intrinsics = frame.get_intrinsics((height, width))
        for _ in range(self.quarter_turns):
            intrinsics = np.array([[0, 1, 0], [-1, 0, width], [0, 0, 1]]) @ intrinsics @ QUARTER_TURN.T
            height, width = width, height
        top, left = self._get_offset(size)
        return np.asarray(intrinsics + np.array([[0, 0, left], [0, 0, top], [0, 0, 0]]))

    def _get_offset(self, size: tuple[int, int]) -> tuple[int, int]:
        height, width = _rotate_size(self.get_source_size(size), self.quarter_turns)
        return (size[0] - height) // 2, (size[1] - width) // 2


def _estimate_quarter_turns(poses: np.ndarray) -> list[int]:
    """Propagate the roll of `poses[0]` along the minimum spanning tree of the poses (Prim's algorithm).

    Against one fixed reference, the roll of an orbit that looks down would grow, and turn views needlessly.
    """
    embeddings, turns = embed_poses(poses), [0] * len(poses)
    distances, parents = np.full(len(poses), np.inf), np.zeros(len(poses), int)
    index, is_pending = 0, np.arange(len(poses)) > 0
    while is_pending.any():
        new_distances = compute_embedding_distances(embeddings, embeddings[index])
        parents[new_distances < distances], distances = index, np.minimum(distances, new_distances)
        index = int(np.where(is_pending, distances, np.inf).argmin())
        is_pending[index] = False
        relative = poses[parents[index], :3, :3].T @ poses[index, :3, :3]
        roll = math.atan2(relative[0, 1] - relative[1, 0], relative[0, 0] + relative[1, 1])
        step = round(roll / (math.pi / 2))
        # Roll is ill-defined between cameras that face apart.
        is_defined = relative[2, 2] > 0 and abs(roll - step * math.pi / 2) < MAX_RESIDUAL_ROLL
        turns[index] = (turns[parents[index]] + step * bool(is_defined)) % 4
    return turns


def _rotate_size(size: tuple[int, int], quarter_turns: int) -> tuple[int, int]:
    return (size[1], size[0]) if quarter_turns % 2 else size


@attrs.frozen(eq=False)
class AlignedFrame(Frame):
    """The frame `source`, seen through `alignment`."""

    source: Frame = attrs.field(kw_only=True)
    alignment: Alignment = attrs.field(kw_only=True)

    def get_intrinsics(self, size: tuple[int, int]) -> np.ndarray:
        """Return the intrinsics on a canvas of `size`."""
        return self.alignment.transform_intrinsics(self.source, size)

    def read_rgb(self, size: tuple[int, int]) -> np.ndarray:
        """Return the aligned image."""
        return self.read_masked_image(size).rgb

    def read_masked_image(self, size: tuple[int, int]) -> MaskedImage:
        """Return the aligned image, with the padding masked."""
        return self.alignment.transform_image(
            self.source.read_masked_image(self.alignment.get_source_size(size)), size
        )

    def read_labels(self, size: tuple[int, int]) -> Labels:
        """Return the aligned labels. Planar depth and world normals are invariant to roll."""
        depth, mask, normal = self.source.read_labels(self.alignment.get_source_size(size))
        normal = None if normal is None else self.alignment.transform_array(normal, size)
        return Labels(
            self.alignment.transform_array(depth, size), self.alignment.transform_array(mask, size), normal
        )


def align_frame(frame: Frame, alignment: Alignment) -> Frame:
    """Return `frame` as seen through `alignment`, or `frame` itself if that is the identity."""
    if alignment == Alignment():
        return frame
    pose = alignment.transform_pose(frame.camera_to_world)
    return AlignedFrame(frame.number, frame.name, pose, frame.lens, source=frame, alignment=alignment)


def stack_views(
    images: Sequence[FrameImage], size: tuple[int, int] | None = None, *, crop: bool = True
) -> tuple[Views, Bool[Tensor, "1 view height width"]]:
    """Return `images` as views of one size, with their cameras adjusted, and their validity masks.

    `images[0]` is resized to `size` (height, width), which defaults to its own. The others are rotated to its roll
    and padded or cropped to its aspect ratio. If `crop` is false, the canvas grows until it holds every pixel.
    """
    size, alignments = size or images[0].size, Alignment.for_source_views([image.frame for image in images])
    if not crop:
        scale_y, scale_x = np.max([alignment.extent for alignment in alignments], axis=0).tolist()
        size = round(size[0] * scale_y), round(size[1] * scale_x)
        alignments = [
            Alignment(a.quarter_turns, (a.extent[0] / scale_y, a.extent[1] / scale_x)) for a in alignments
        ]
    aligned, poses, intrinsics = [], [], []
    for image, alignment in zip(images, alignments, strict=True):
        source_size = alignment.get_source_size(size)
        rgb = resize_array(image.rgb.astype(np.float32) / 255, source_size).clip(0, 1)
        aligned.append(
            alignment.transform_image(MaskedImage(rgb, resize_mask(image.valid_mask, source_size)), size)
        )
        poses.append(alignment.transform_pose(image.camera_to_world))
        intrinsics.append(alignment.transform_intrinsics(image.frame, size))
    cameras = Cameras(torch.from_numpy(np.stack(poses))[None], torch.from_numpy(np.stack(intrinsics))[None], *size)
    valid_mask = torch.from_numpy(np.stack([image.valid_mask for image in aligned]))[None]
    return Views(to_channels_first([image.rgb for image in aligned]), cameras), valid_mask
