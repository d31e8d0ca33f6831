"""The presets. A plugin adds its own sizes and losses to them through `Plugin.presets`."""

from collections.abc import Mapping
from typing import Any

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "smoke": {
        "steps": 8,
        "data": {"image_size": [24, 32]},
        "volume": {"shape": [12, 8, 12], "voxel_size": 0.5},
        "log_every": 2,
        "validation_windows": 4,
    },
    "quick": {
        "steps": 2000,
        "data": {"train_target_size": [48, 64]},
    },
    "main": {
        "steps": 150_000,
        "accumulation": 2,
        "data": {"image_size": [128, 160]},
        "volume": {"shape": [48, 32, 48]},
        "optimizer": {"learning_rate": 5e-4, "warmup": 0.01},
        "log_every": 100,
        "checkpoint_every": 2000,
        "validate_every": 5000,
    },
}

# The default losses of every architecture. Other models declare their own.
SCENE_LOSSES: Mapping[str, Any] = {"losses": {"color": {}, "depth": {}, "normal": {}, "opacity": {}}}
