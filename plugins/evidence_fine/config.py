"""The options of `evidence_fine` and its presets."""

from typing import Any

import attrs
from attrs.validators import deep_iterable, ge, gt, le, lt, min_len, optional

from core.config import merge_mappings

_widths: Any = deep_iterable([ge(1), le(1024)], min_len(1))


@attrs.frozen(kw_only=True)
class EvidenceFineConfig:
    """Resolutions, network widths, and the limits on completion.

    A stored config that lacks an option gets the default below, so each default selects the original behavior.
    """

    # The approximate pixel count of the plane sweep.
    image_pixels: int = attrs.field(default=96 * 128, validator=[ge(1024), le(1024**2)])
    planes: int = attrs.field(default=48, validator=[ge(8), le(256)])
    # Every context pixel gets a surfel, up to about this total.
    surfels: int = attrs.field(default=4 * 256 * 256, validator=[ge(1024), le(2**24)])
    # The 3D network's channels at its finest level and at the others.
    volume_widths: tuple[int, int] = attrs.field(default=(8, 24), validator=_widths)
    # The channels of each U-Net, from its finest level down.
    half_widths: tuple[int, ...] = attrs.field(default=(32, 48, 64, 96), validator=_widths)
    full_widths: tuple[int, ...] = attrs.field(default=(16, 32), validator=_widths)
    backdrop_widths: tuple[int, ...] = attrs.field(default=(32, 48, 64), validator=_widths)
    # The number of refinements at half size.
    rounds: int = attrs.field(default=1, validator=[ge(1), le(8)])
    # The gate at confidence 1. It rises to 1 at confidence 0.
    gate_floor: float = attrs.field(default=0.25, validator=[gt(0), le(1)])
    residual_bound: float = attrs.field(default=4.0, validator=[gt(0), le(8)])

    # The untrained model outputs exactly the evidence state.
    start_from_evidence: bool = False
    # Confidence also requires geometric consistency with a source view, and a depth that parallax can resolve.
    # That of `estimate_depth` always does.
    cross_check: bool = False
    # A surfel whose confidence exceeds 0.5 changes its log distance by at most this.
    max_confident_move: float | None = attrs.field(default=None, validator=optional(gt(0)))
    # Refine and upsample depth to the input size, with a range for each view that extends to infinity.
    cascade: bool = False
    # The cascade also matches learned features. These are the channels of their U-Nets at half size and at the
    # finer levels.
    learned_matching: bool = attrs.field(default=False)
    coarse_feature_widths: tuple[int, ...] = attrs.field(default=(32, 48, 64), validator=_widths)
    fine_feature_widths: tuple[int, ...] = attrs.field(default=(16, 24), validator=_widths)
    # In training, the cascade removes each source view but one with this probability.
    source_dropout: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])

    @learned_matching.validator
    def _require_cascade(self, _: Any, learned_matching: bool) -> None:
        if (learned_matching or self.source_dropout) and not self.cascade:
            raise ValueError("'learned_matching' and 'source_dropout' require 'cascade' to be true")


_CASCADE_PRESET = {
    "options": {"cascade": True, "source_dropout": 0.15},
    "losses": {
        "stage_depth": {},
        "context_depth": False,
        "depth": {"weight": 0.3},
        "retrieval_uncertainty": {"weight": 0.01},
    },
    "transforms": {"context_dropout": False},
    "data": {"name": "scenes", "target_views": 1},
    "optimizer": {"learning_rate": 1.5e-3},
    "log_every": 50,
}

PRESETS: dict[str, Any] = {
    "*": {
        "options": {"start_from_evidence": True, "cross_check": True, "max_confident_move": 0.09},
        "losses": {
            "color": {"weight": 0.2, "logarithmic": True},
            "normal": False,
            "opacity": False,
            "context_depth": {},
            "retrieval_uncertainty": {"source": "model", "error": "depth", "weight": 0.04},
            "residual_penalty": {},
        },
        "data": {"train_target_size": None, "context_depth": True, "lifelike": True},
        "transforms": {"context_dropout": {"frames": 0.15, "from_frames": 3}},
    },
    "smoke": {
        "options": {
            "image_pixels": 1024,
            "planes": 16,
            "volume_widths": [4, 4],
            "half_widths": [8, 8],
            "full_widths": [8],
            "backdrop_widths": [8],
        }
    },
    "quick": {"steps": 1050},
    "standard": {"steps": 5200, "options": {"rounds": 2, "planes": 64}},
    "main": {
        "options": {
            "image_pixels": 256 * 256,
            "planes": 96,
            "volume_widths": [16, 48],
            "half_widths": [64, 96, 128, 192, 256],
            "full_widths": [32, 64],
            "backdrop_widths": [64, 96, 128],
            "rounds": 2,
        },
        "data": {"image_size": [256, 256]},
    },
    # Fine-tunes a `quick` run into the built-in weights, on a CPU.
    "pretrained": merge_mappings(
        _CASCADE_PRESET,
        {
            "steps": 1750,
            "options": {"image_pixels": 8192},
            "losses": {"color": {"weight": 0.05}},
            "data": {"image_size": [160, 208]},
            "optimizer": {"warmup": 0.008},
        },
    ),
    # A wider cascade with learned matching, for a GPU.
    "large": merge_mappings(
        _CASCADE_PRESET,
        {
            "steps": 6000,
            "batch_size": 6,
            "options": {
                "planes": 64,
                "volume_widths": [8, 32],
                "half_widths": [48, 64, 96, 128],
                "full_widths": [32, 48],
                "rounds": 2,
                "learned_matching": True,
            },
            "losses": {"color": {"weight": 0.1}},
            "data": {"image_size": [192, 256], "options": {"pose_noise_pixels": 2.0}},
            "optimizer": {"weight_decay": 0.1},
        },
    ),
}
