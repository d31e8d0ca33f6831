"""The options of the video model, and its presets."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs
from attrs.validators import deep_iterable, ge, gt, le, optional

from core.retrieval import Layout

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"

_positive_elements: Any = deep_iterable(ge(1))


@attrs.frozen(kw_only=True)
class VideoConfig:
    """The transformer, its codec, the noise schedule and how it is evaluated."""

    # Wan weights in diffusers' format, by hub name or directory. If None, a new transformer has this size.
    transformer: str | None = None
    layers: int = attrs.field(default=3, validator=ge(1))
    heads: int = attrs.field(default=4, validator=ge(1))
    head_width: int = attrs.field(default=16, validator=ge(6))
    # The same for the VAE. If None, latents are the images' low frequencies at 1 / `downscale` of their size.
    vae: str | None = None
    downscale: int = attrs.field(default=3, validator=ge(1))
    # Whether the VAE packs a chunk's 4n + 1 frames into n + 1 latents. Otherwise it encodes frames independently.
    pack_frames: bool = False

    layout: Layout = "suffix"
    # What the rotary positions encode: a point on the token's ray, or Wan's frame, row and column.
    positions: Literal["rays", "grid"] = "rays"
    # The typical scene depth, in the units of the poses.
    typical_depth: float = attrs.field(default=3.0, validator=gt(0))
    # The rows and columns of a spatial memory of each context frame, which target tokens read before block 0.
    memory_grid: tuple[int, int] | None = attrs.field(default=None, validator=optional(_positive_elements))
    # The index of the block whose output is passed to the losses as features.
    feature_block: int = attrs.field(default=1, validator=ge(0))

    shift: float = attrs.field(default=5.0, validator=gt(0))
    # The fraction of training windows whose context is dropped, so that the no-context baseline is in distribution.
    no_context_share: float = attrs.field(default=0.1, validator=[ge(0), le(1)])
    gradient_checkpointing: bool = False
    # The revision of the training step. Every preset sets 2, and the default is that of runs that stored no value.
    # Revision 1 zeroes dropped context before encoding, and applies the schedule's weight to the main term only.
    revision: Literal[1, 2] = 1

    sampling_steps: int = attrs.field(default=4, validator=ge(1))
    # The number of frames at the end of a chunk that are scored as its revisit tail.
    tail: int = attrs.field(default=1, validator=ge(1))
    # The noise level at which the predicted log error and reprojection confidence are evaluated.
    probe_sigma: float = attrs.field(default=0.9, validator=[gt(0), le(1)])

    def __attrs_post_init__(self) -> None:
        if self.head_width % 2:
            raise ValueError(f"'head_width' must be even: {self.head_width}")
        if self.pack_frames and not self.vae:
            raise ValueError("'pack_frames' needs a 'vae'")


PRESETS: Mapping[str, Mapping[str, Any]] = {
    "*": {
        "losses": {"denoising": {}, "retrieval_uncertainty": {"source": "model"}},
        "data": {"name": "room_returns", "target_views": 4},
        "options": {"revision": 2},
    },
    "smoke": {
        "options": {"layers": 2, "memory_grid": [2, 3]},
        "data": {"image_size": [24, 36]},
        "validation_windows": 2,
    },
    "quick": {
        "steps": 16_000,
        "batch_size": 4,
        "data": {"image_size": [36, 48], "train_target_size": None},
        "optimizer": {"learning_rate": 4e-3},
        "log_every": 100,
        "validate_every": 4000,
        "monitor_windows": 4,
        "validation_windows": 32,
    },
    "main": {
        "steps": 40_000,
        "accumulation": 8,
        "options": {
            "transformer": WAN,
            "vae": WAN,
            "pack_frames": True,
            "positions": "grid",
            "feature_block": 14,
            "shift": 15.0,
            "gradient_checkpointing": True,
            "sampling_steps": 50,
            "tail": 4,
        },
        "data": {"image_size": [352, 640], "context_views": 5, "target_views": 81},
        "optimizer": {"algorithm": "adamw", "learning_rate": 5e-5},
        "monitor_windows": 1,
        "validation_windows": 8,
    },
}
