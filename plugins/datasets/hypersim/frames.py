"""Decode Hypersim's preview images, ray lengths and normals."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

import attrs
import h5py
import numpy as np
from PIL import Image
from safetensors import safe_open

from core.captures import MAX_FRAMES, Capture, Frame, Labels, Lens, fit_lens_to_image, open_image, to_rgb
from core.errors import UserError
from plugins.datasets.hypersim.layout import LABEL_MAPS, get_frame_path
from plugins.datasets.hypersim.pinhole import PinholeCamera

PixelKind = Literal["rgb", "maps"]

# Converts the linear color.jpg to gamma.jpg.
GAMMA_LOOKUP_TABLE = (255 * np.linspace(0, 1, 256) ** (1 / 2.2)).round().astype(int).tolist() * 3


def read_hdf5_array(path: Path, shape: Sequence[int | None]) -> np.ndarray:
    """Read an HDF5 file's floating-point array. In `shape`, None matches a frame count up to `MAX_FRAMES`."""
    try:
        with h5py.File(path, locking=False) as file:
            dataset = file["dataset"]
            expected_shape = tuple(size or min(len(dataset), MAX_FRAMES) for size in shape)
            if dataset.shape != expected_shape or dataset.dtype.kind != "f":
                raise ValueError(f"expected floats of shape {expected_shape}, got {dataset.dtype} {dataset.shape}")
            return np.asarray(dataset)
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Delete it and download it again.") from None


@attrs.frozen(eq=False)
class Trajectory:
    """The files of one camera trajectory. Pixels are resized but not converted, so that they cache compactly."""

    scene_directory: Path
    camera: str
    encoding: str
    pinhole: PinholeCamera
    frame_numbers: Sequence[int]
    # Validated cache files, by pixel kind and (height, width).
    cache_paths: dict[tuple[PixelKind, tuple[int, int]], Path] = attrs.field(factory=dict)

    def get_source_paths(self, kind: PixelKind, number: int) -> list[Path]:
        """Return the files from which frame `number` is decoded."""
        modalities = LABEL_MAPS if kind == "maps" else (self.encoding,)
        return [self.scene_directory / get_frame_path(self.camera, number, modality) for modality in modalities]

    def read_pixels(self, kind: PixelKind, number: int, size: tuple[int, int]) -> np.ndarray:
        """Return uint8 RGB, or the stored ray length and normal as four float16 channels that are NaN if absent."""
        if cache_path := self.cache_paths.get((kind, size)):
            with safe_open(cache_path, "np") as file:
                return np.asarray(file.get_slice("pixels")[self.frame_numbers.index(number)])
        decode = self._decode_maps if kind == "maps" else self._decode_rgb
        return decode(*self.get_source_paths(kind, number), size=size)

    def _decode_rgb(self, path: Path, *, size: tuple[int, int]) -> np.ndarray:
        with open_image(path) as stored_image:
            image = to_rgb(fit_lens_to_image(stored_image, self.pinhole.lens, path))
        image = image.point(GAMMA_LOOKUP_TABLE) if self.encoding == "color" else image
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))

    def _decode_maps(self, ray_length_path: Path, normal_path: Path, *, size: tuple[int, int]) -> np.ndarray:
        lens, maps = self.pinhole.lens, np.full((*size, 4), np.nan, np.float16)
        stored_size, indices = (lens.height, lens.width), np.ix_(*_compute_nearest_indices(lens, size))
        if ray_length_path.exists():
            maps[..., 0] = read_hdf5_array(ray_length_path, stored_size)[indices]
        if normal_path.exists():
            maps[..., 1:] = read_hdf5_array(normal_path, (*stored_size, 3))[indices]
        return maps


@attrs.frozen(eq=False)
class HypersimFrame(Frame):
    """A frame whose `number` is the one in its file names."""

    trajectory: Trajectory = attrs.field(kw_only=True)

    def read_rgb(self, size: tuple[int, int]) -> np.ndarray:
        """Return gamma-encoded RGB in [0, 1] at `size` (height, width), for any preview encoding."""
        return self.trajectory.read_pixels("rgb", self.number, size).astype(np.float32) / 255

    def read_labels(self, size: tuple[int, int]) -> Labels:
        """Return planar depth in meters, and camera-facing unit normals in world axes. Missing values are 0."""
        maps = self.trajectory.read_pixels("maps", self.number, size).astype(np.float32)
        maps[~np.isfinite(maps)] = 0
        rays = _compute_unit_rays(self.lens, size)
        normal = maps[..., 1:] @ self.trajectory.pinhole.pinhole_to_stored.astype(np.float32)
        norm, ray_dot_normal = np.sqrt(_dot(normal, normal)), _dot(normal, rays)
        normal *= (np.where(ray_dot_normal > 0, -1, 1) / np.where(norm > 0, norm, 1))[..., None]
        world_normal = normal @ self.camera_to_world[:3, :3].T.astype(np.float32)
        return Labels(maps[..., 0] * rays[..., 2], np.ones(size, bool), world_normal)


def get_trajectory(capture: Capture) -> Trajectory:
    """Return the trajectory of a Hypersim capture."""
    frame = capture.frames[0]
    assert isinstance(frame, HypersimFrame)
    return frame.trajectory


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("hwc,hwc->hw", first, second))


def _compute_nearest_indices(lens: Lens, size: tuple[int, int]) -> list[np.ndarray]:
    """Return row and column indices for nearest-neighbor resizing, which keeps edges sharp and NaN local."""
    return [
        (2 * np.arange(new_length) + 1) * stored_length // (2 * new_length)
        for stored_length, new_length in zip((lens.height, lens.width), size, strict=True)
    ]


@lru_cache(maxsize=4)
def _compute_unit_rays(lens: Lens, size: tuple[int, int]) -> np.ndarray:
    rows, columns = _compute_nearest_indices(lens, size)
    column_step, row_step, corner_ray = np.linalg.inv(lens.intrinsics).T
    rays = (columns[:, None] + 0.5) * column_step + ((rows[:, None] + 0.5) * row_step + corner_ray)[:, None]
    return np.asarray(rays / np.sqrt(_dot(rays, rays))[..., None], np.float32)
