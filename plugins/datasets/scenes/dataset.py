"""The `scenes` data set: each window is a new procedural scene, generated from its split and index."""

import attrs
import torch
from attrs.validators import ge, le

from core.errors import UserError
from core.extension import TEST, TRAIN, VALIDATION, Dataset
from core.plugin import hookimpl
from core.randomness import generator
from core.records import Window
from plugins.datasets.rooms.dataset import alter_poses, split_cameras
from plugins.datasets.rooms.sensor import add_pose_noise
from plugins.datasets.scenes.generation import sample_handheld_scene, validate_kind
from plugins.datasets.scenes.kinds import KINDS
from plugins.datasets.scenes.sampling import sample_weighted
from plugins.datasets.scenes.sensor import Sensor

# Most estimated poses are far better than the worst: the median error is 1 / 32 of the largest.
POSE_NOISE_EXPONENT = 5


@attrs.frozen(kw_only=True)
class ScenesConfig:
    """The number of scenes, the mix of kinds, and the camera distribution."""

    seed: int = attrs.field(default=0, validator=ge(0))
    train_scenes: int = attrs.field(default=1_000_000, validator=[ge(1), le(10**8)])
    held_out_scenes: int = attrs.field(default=128, validator=[ge(1), le(10**6)])
    # Relative frequencies by kind. Kinds that are left out are not generated.
    kind_weights: dict[str, float] = attrs.field(
        factory=lambda: {name: kind.weight for name, kind in KINDS.items()}
    )
    # The range of the angle between neighboring cameras at the subject. Its logarithm has a triangular density.
    baseline_degrees: tuple[float, float] = (1.0, 30.0)
    # The largest standard deviation, in pixels, of the rotation error of the training split's context poses.
    pose_noise_pixels: float = attrs.field(default=1.5, validator=[ge(0), le(100)])

    def __attrs_post_init__(self) -> None:
        for kind in self.kind_weights:
            validate_kind(kind)
        weights = self.kind_weights.values()
        if not (0 < sum(weights) < float("inf") and min(weights) >= 0):
            raise UserError(
                f"`kind_weights` must be non-negative with a finite, positive sum, got {self.kind_weights}."
            )
        if not 0 < self.baseline_degrees[0] <= self.baseline_degrees[1] <= 90:
            raise UserError(
                f"`baseline_degrees` must be an ascending pair in (0, 90], got {self.baseline_degrees}."
            )


class Scenes(Dataset):
    """Procedural objects, gardens, facades, streets, foliage and rooms, with exact depth and normals.

    Depth is +inf on the sky and on empty backgrounds, and finite and positive everywhere else.
    """

    name = "scenes"
    Config = ScenesConfig

    def sizes(self) -> dict[str, int]:
        """Return the number of scenes in each split."""
        held_out_count = self.config.held_out_scenes
        return {TRAIN: self.config.train_scenes, VALIDATION: held_out_count, TEST: held_out_count}

    def get_kind(self, split: str, index: int) -> str:
        """Return the kind of scene that a window shows."""
        return sample_weighted(generator(self.config.seed, index, f"scenes/kind/{split}"), self.config.kind_weights)

    def scene_name(self, split: str, index: int) -> str:
        """Return a name that begins with the scene's kind."""
        return f"{self.get_kind(split, index)}-{split}-{index}"

    def window(self, split: str, index: int) -> Window:
        """Generate and render one scene. The split is part of the random key, so splits share no scene."""
        return self._generate_window(split, index, alter_targets=False)

    def window_with_altered_targets(self, split: str, index: int) -> Window:
        """Render the same scene with the target cameras translated and rotated by a half turn."""
        return self._generate_window(split, index, alter_targets=True)

    def _generate_window(self, split: str, index: int, *, alter_targets: bool) -> Window:
        random, target_count = generator(self.config.seed, index, f"scenes/{split}"), self.data.target_views
        frame_count, (low, high) = self.data.context_views + target_count, self.config.baseline_degrees
        baseline = low * (high / low) ** random.triangular(0, 0.75, 1)
        scene, cameras = sample_handheld_scene(
            random, self.get_kind(split, index), frame_count, self.data.image_size, baseline
        )

        context_cameras, target_cameras = split_cameras(random, cameras, target_count)
        if alter_targets:
            target_cameras = alter_poses(target_cameras, 0.01)

        context = scene.render_radiance(context_cameras)
        sensor = Sensor.from_radiance(context).randomize(random)
        context_views = sensor.expose(random, context)
        if split == TRAIN:
            max_angle_std = self.config.pose_noise_pixels / cameras.intrinsics[0, 0, 0, 0].item()
            context_views = add_pose_noise(random, context_views, max_angle_std, POSE_NOISE_EXPONENT)
        target = scene.render_radiance(target_cameras.resized(*self.data.target_size(split)))
        target = attrs.evolve(target, views=sensor.expose(random, target))
        return Window(context_views, target, torch.tensor([False]), context_depth=context.depth)


@hookimpl
def scene_state_datasets() -> list[type[Dataset]]:
    """Register the `scenes` data set."""
    return [Scenes]
