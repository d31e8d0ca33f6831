"""The `rooms` data set: each window is a new room, generated from its split and index."""

import attrs
import numpy as np
import torch
from attrs.validators import ge, le

from core.extension import TEST, TRAIN, VALIDATION, Dataset
from core.plugin import hookimpl
from core.randomness import generator
from core.records import Cameras, Window
from plugins.datasets.rooms.cameras import sample_intrinsics, sample_trajectory
from plugins.datasets.rooms.furnishing import Room, generate_room
from plugins.datasets.rooms.lifelike import generate_lifelike_room
from plugins.datasets.rooms.rendering import render_room
from plugins.datasets.rooms.sensor import Sensor, add_pose_noise

# The probability that the targets lie between context views, and not beyond them.
INTERPOLATION_PROBABILITY = 0.8


@attrs.frozen(kw_only=True)
class RoomsConfig:
    """The number of rooms, and the augmentation of the training split."""

    seed: int = attrs.field(default=0, validator=ge(0))
    train_rooms: int = attrs.field(default=1_000_000, validator=[ge(1), le(10**8)])
    held_out_rooms: int = attrs.field(default=64, validator=[ge(1), le(10**6)])
    # The fraction of training rooms not declared metric, so that a model also learns volumes scaled to fit.
    unscaled_share: float = attrs.field(default=0.65, validator=[ge(0), le(1)])
    # Whether the training split's context poses have a small rotation error.
    pose_noise: bool = True


class Rooms(Dataset):
    """Procedural furnished rooms with exact depth and normals."""

    name = "rooms"
    Config = RoomsConfig

    def sizes(self) -> dict[str, int]:
        """Return the number of rooms in each split."""
        held_out_count = self.config.held_out_rooms
        return {TRAIN: self.config.train_rooms, VALIDATION: held_out_count, TEST: held_out_count}

    def window(self, split: str, index: int) -> Window:
        """Generate and render one room. The split is part of the random key, so splits share no room."""
        return self._generate_window(split, index, alter_targets=False)

    def window_with_altered_targets(self, split: str, index: int) -> Window:
        """Render the same room with the target cameras translated and rotated by a half turn."""
        return self._generate_window(split, index, alter_targets=True)

    def _generate_window(self, split: str, index: int, *, alter_targets: bool) -> Window:
        random = generator(self.config.seed, index, f"rooms/{split}")
        is_lifelike = self.data.lifelike and split == TRAIN
        frame_count = self.data.context_views + self.data.target_views
        room, poses = (generate_lifelike_room if is_lifelike else _generate_plain_room)(random, frame_count)
        intrinsics = torch.from_numpy(sample_intrinsics(random, *self.data.image_size)).expand(1, frame_count, 3, 3)
        cameras = Cameras(torch.from_numpy(poses)[None], intrinsics, *self.data.image_size)
        context_cameras, target_cameras = split_cameras(random, cameras, self.data.target_views)
        if alter_targets:
            target_cameras = alter_poses(target_cameras, 0.1)

        radiance = render_room(room, context_cameras, antialias=is_lifelike)
        sensor = Sensor.sample(random, radiance.views.images.mean().item(), is_lifelike=is_lifelike)
        context = sensor.expose(random, radiance.views)
        is_metric = split != TRAIN or random.random() >= self.config.unscaled_share
        if split == TRAIN and self.config.pose_noise:
            context = add_pose_noise(random, context)
        target = render_room(room, target_cameras.resized(*self.data.target_size(split)), antialias=is_lifelike)
        target = attrs.evolve(target, views=sensor.expose(random, target.views))
        return Window(context, target, torch.tensor([is_metric]), context_depth=radiance.depth)


def split_cameras(random: np.random.Generator, cameras: Cameras, target_count: int) -> tuple[Cameras, Cameras]:
    """Divide a trajectory at random into context cameras and `target_count` target cameras, each in order."""
    order = random.permutation(cameras.count).tolist()
    if random.random() < INTERPOLATION_PROBABILITY:
        order.sort(key=lambda frame: frame in (0, cameras.count - 1))
    return cameras.select(sorted(order[target_count:])), cameras.select(sorted(order[:target_count]))


def alter_poses(cameras: Cameras, offset: float) -> Cameras:
    """Rotate `cameras` by a half turn about their y axis, and add `offset` meters to each world coordinate."""
    poses = cameras.camera_to_world * torch.tensor([-1, 1, -1, 1])
    poses[..., :3, 3] += offset
    return attrs.evolve(cameras, camera_to_world=poses)


def _generate_plain_room(random: np.random.Generator, frame_count: int) -> tuple[Room, np.ndarray]:
    room_size = np.exp(random.uniform(np.log((2.8, 2.8, 2.3)), np.log((8.5, 8.5, 3.6))))
    poses = sample_trajectory(random, room_size, frame_count)
    return generate_room(random, room_size, poses[:, :3, 3]), poses


@hookimpl
def scene_state_datasets() -> list[type[Dataset]]:
    """Register the `rooms` data set."""
    return [Rooms]
