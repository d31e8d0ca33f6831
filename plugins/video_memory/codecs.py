"""Conversion between frames and latents. A codec is frozen, and is not saved with a run."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Float
from scipy.fft import dct
from torch import Tensor

from core.precision import full_precision
from core.retrieval import LatentLayout
from plugins.video_memory.wan import load_pretrained

Frames = Float[Tensor, "batch _frame 3 height width"]
Latents = Float[Tensor, "batch channel _latent rows columns"]

# These normalize images to approximately zero mean and unit variance.
IMAGE_MEAN, IMAGE_SCALE = 0.45, 5.0


class Codec(ABC):
    """Encodes RGB in [0, 1]. Only a `chunk` may be compressed in time: context frames need not be adjacent."""

    channels: int
    layout: LatentLayout

    @abstractmethod
    def latent_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (rows, columns) of the latent of a `height` x `width` frame, a multiple of the patch size."""

    @abstractmethod
    def encode(self, frames: Frames, *, chunk: bool) -> Latents:
        """Return the float32 latents of `frames`. `chunk` is true if they are consecutive."""

    @abstractmethod
    def decode(self, latents: Latents, height: int, width: int) -> Frames:
        """Return the `height` x `width` pixel frames of a chunk's `latents`."""


@lru_cache(maxsize=16)
def _build_low_pass_matrix(size: int, output_size: int) -> np.ndarray:
    """Return the orthonormal matrix that resamples `size` to `output_size` samples by truncating their DCT."""
    frequency_count = min(size, output_size)
    output_basis, input_basis = (
        dct(np.eye(length), norm="ortho", axis=0)[:frequency_count] for length in (output_size, size)
    )
    return (output_basis.T @ input_basis).astype(np.float32)


class CosineCodec(Codec):
    """Keeps the lowest spatial frequencies. Like a VAE's, its latents are nearly shift-equivariant."""

    channels = 3

    def __init__(self, downscale: int) -> None:
        self.layout = LatentLayout(spatial=downscale, temporal=1)

    def latent_size(self, height: int, width: int) -> tuple[int, int]:
        """Round up, so that images may have any size."""
        patch = self.layout.patch
        rows, columns = (patch * math.ceil(side / (self.layout.spatial * patch)) for side in (height, width))
        return rows, columns

    @full_precision
    def encode(self, frames: Frames, *, chunk: bool) -> Latents:
        """Encode each frame independently."""
        vertical, horizontal, gain = self._get_resampling_matrices(frames, *frames.shape[-2:])
        return (vertical @ ((frames.float() - IMAGE_MEAN) @ horizontal.T) * gain).transpose(1, 2)

    @full_precision
    def decode(self, latents: Latents, height: int, width: int) -> Frames:
        """Return the frames that have these latents and no higher frequencies."""
        vertical, horizontal, gain = self._get_resampling_matrices(latents, height, width)
        return (vertical.T @ latents.transpose(1, 2) @ horizontal / gain + IMAGE_MEAN).clamp(0, 1)

    def _get_resampling_matrices(self, like: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, float]:
        rows, columns = self.latent_size(height, width)
        vertical, horizontal = (
            torch.from_numpy(_build_low_pass_matrix(*axis)).to(like.device)
            for axis in ((height, rows), (width, columns))
        )
        return vertical, horizontal, IMAGE_SCALE * math.sqrt(rows * columns / (height * width))


class WanCodec(Codec):
    """Wan's VAE, with latents normalized by the statistics in its config."""

    def __init__(self, source: str, *, pack_frames: bool) -> None:
        self.vae = load_pretrained("AutoencoderKLWan", source, "vae").eval().requires_grad_(False)
        config = self.vae.config
        self.channels = config.z_dim
        self.layout = LatentLayout(
            spatial=config.scale_factor_spatial, temporal=config.scale_factor_temporal if pack_frames else 1
        )

    def latent_size(self, height: int, width: int) -> tuple[int, int]:
        """Raise `ContractError` for a size that Wan would crop."""
        self.layout.token_size(height, width)
        return self.layout.latent_size(height, width)

    @torch.no_grad()
    def encode(self, frames: Frames, *, chunk: bool) -> Latents:
        """Return the normalized mode of the posterior."""
        self.latent_size(*frames.shape[-2:])
        video, (mean, std) = 2 * frames.transpose(1, 2) - 1, self._get_latent_statistics(frames)
        if chunk:
            self.layout.pose_frames(frames.shape[1])
        parts = [
            self.vae.to(frames.device).encode(part).latent_dist.mode() for part in self._split_frames(video, chunk)
        ]
        return (torch.cat(parts, 2).float() - mean) / std

    @torch.no_grad()
    def decode(self, latents: Latents, height: int, width: int) -> Frames:
        """Invert `encode` for a chunk."""
        mean, std = self._get_latent_statistics(latents)
        parts = [
            self.vae.to(latents.device).decode(part).sample
            for part in self._split_frames(latents * std + mean, True)
        ]
        return ((torch.cat(parts, 2).float().transpose(1, 2) + 1) / 2).clamp(0, 1)

    def _split_frames(self, video: Tensor, chunk: bool) -> tuple[Tensor, ...]:
        return (video,) if chunk and self.layout.temporal > 1 else video.split(1, 2)

    def _get_latent_statistics(self, like: Tensor) -> Float[Tensor, "2 channel 1 1 1"]:
        config = self.vae.config
        return torch.tensor([config.latents_mean, config.latents_std], device=like.device)[..., None, None, None]
