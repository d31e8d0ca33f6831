"""The config schema of a run."""

import math
from typing import Any, Literal

import attrs
from attrs.validators import deep_iterable, ge, gt, le, optional

from core.records import MAX_CONTEXT_VIEWS, MAX_VOXELS

MAX_IMAGE_SIDE = 8192

_validate_image_size: Any = deep_iterable([ge(8), le(MAX_IMAGE_SIDE)])


@attrs.frozen(kw_only=True)
class VolumeConfig:
    """The voxel grid, and the rule that fits it to the context views."""

    # The voxel counts along the x, y and z axes of the mean context camera.
    shape: tuple[int, int, int] = attrs.field(default=(32, 24, 32), validator=deep_iterable(ge(2)))
    # In meters. Non-metric data is scaled to fit the grid.
    voxel_size: float = attrs.field(default=0.25, validator=gt(0))
    # Weights are valid only for the rule that they were trained with, so a changed rule needs a new name.
    placement: Literal["sweep_box"] = "sweep_box"

    @shape.validator
    def _validate_voxel_count(self, _: Any, shape: tuple[int, int, int]) -> None:
        if math.prod(shape) > MAX_VOXELS:
            raise ValueError(f"'shape' may hold {MAX_VOXELS:,} voxels at most: {shape}")


@attrs.frozen(kw_only=True)
class DataConfig:
    """The data set, and the view counts and (height, width) of its windows."""

    # The data set plugin. By default it is detected from `path`, or is `rooms` if there is no path.
    name: str | None = None
    path: str | None = None
    # Declares that the poses at `path` are in meters.
    metric: bool = False
    # The camera convention of the poses at `path`, if it is not that of their format.
    pose_convention: str | None = None
    context_views: int = attrs.field(default=4, validator=[ge(1), le(MAX_CONTEXT_VIEWS)])
    target_views: int = attrs.field(default=2, validator=[ge(1), le(256)])
    image_size: tuple[int, int] = attrs.field(default=(96, 128), validator=_validate_image_size)
    # Smaller targets make training steps faster. Evaluation ignores this key.
    train_target_size: tuple[int, int] | None = attrs.field(default=None, validator=optional(_validate_image_size))
    # Evaluations also compute LPIPS, which needs the `lpips` extra.
    lpips: bool = False
    # Also read the context views' depth in training, for the `context_depth` loss.
    context_depth: bool = False
    # Procedural training windows get the clutter, lighting and camera motion of real captures.
    lifelike: bool = False
    options: dict[str, Any] = attrs.field(factory=dict)

    def target_size(self, split: str) -> tuple[int, int]:
        """Return the (height, width) of the target views of `split`."""
        return self.train_target_size if split == "train" and self.train_target_size else self.image_size


@attrs.frozen(kw_only=True)
class OptimizerConfig:
    """The optimizer, with a linear warm-up and a linear decay to zero."""

    # "muon" uses AdamW for biases and output heads.
    algorithm: Literal["muon", "adamw"] = "muon"
    learning_rate: float = attrs.field(default=2e-3, validator=gt(0))
    weight_decay: float = attrs.field(default=0.01, validator=ge(0))
    # Fractions of the run's steps.
    warmup: float = attrs.field(default=0.03, validator=[ge(0), le(1)])
    decay: float = attrs.field(default=0.6, validator=[ge(0), le(1)])
    clip_norm: float = attrs.field(default=1.0, validator=gt(0))


# The keys that a resumed run may change, because its weights do not depend on them.
RESUMABLE_KEYS = ("checkpoint_every", "log_every", "validate_every", "monitor_windows", "device", "workers")

# The sections of a config that map plugin names to options, with the kind of plugin that each takes.
PLUGIN_SECTIONS = {"losses": "loss", "sampler": "sampler", "transforms": "transform"}


@attrs.frozen(kw_only=True)
class RunConfig:
    """The config of a run. Steps and intervals are in micro-steps, of which `accumulation` form one update."""

    preset: str = "quick"
    state_architecture: str = "legacy"
    # A model plugin to train in place of the architecture.
    model: str | None = None
    # The options of the architecture or model.
    options: dict[str, Any] = attrs.field(factory=dict)
    # Each loss's options, or false to disable one of the preset's losses.
    losses: dict[str, Any] = attrs.field(factory=dict)
    # Likewise for at most one context sampler, and for the context transforms, which run in this order.
    sampler: dict[str, Any] = attrs.field(factory=dict, validator=attrs.validators.max_len(1))
    transforms: dict[str, Any] = attrs.field(factory=dict)
    data: DataConfig = DataConfig()
    volume: VolumeConfig = VolumeConfig()
    optimizer: OptimizerConfig = OptimizerConfig()

    # A finished run, by path or bundled name, whose model weights initialize this one.
    start_from: str | None = None
    # Selects the final weights. The "best" rules use the validations during training.
    checkpoint_rule: Literal["last", "best_abs_rel", "best_psnr"] = "last"
    steps: int = attrs.field(default=1000, validator=ge(1))
    batch_size: int = attrs.field(default=1, validator=[ge(1), le(4096)])
    accumulation: int = attrs.field(default=1, validator=ge(1))
    seed: int = attrs.field(default=0, validator=ge(0))
    # "auto" is CUDA if it is available.
    device: str = "auto"
    # The number of processes that prefetch windows. The default is up to 16 on a GPU and 0 on a CPU.
    workers: int | None = attrs.field(default=None, validator=optional([ge(0), le(256)]))
    # "auto" is bf16 on CUDA, and float32 on a CPU, where bf16 convolutions are far slower.
    precision: Literal["auto", "float32", "bf16"] = "auto"

    # If set, the logs are also sent to this Weights & Biases project.
    wandb_project: str | None = None
    log_every: int = attrs.field(default=20, validator=ge(1))
    checkpoint_every: int = attrs.field(default=500, validator=ge(1))
    validate_every: int = attrs.field(default=1000, validator=ge(1))
    # The window counts of each validation during training, and of the final validation.
    monitor_windows: int = attrs.field(default=16, validator=ge(1))
    validation_windows: int = attrs.field(default=64, validator=ge(1))

    @property
    def plugin(self) -> str:
        """The name of the trained architecture or model."""
        return self.model or self.state_architecture

    def enabled(self, section: str) -> dict[str, Any]:
        """Return the options of each enabled plugin in `section`, which is a key of `PLUGIN_SECTIONS`."""
        items = getattr(self, section).items()
        return {name: {} if options in (None, True) else options for name, options in items if options is not False}
