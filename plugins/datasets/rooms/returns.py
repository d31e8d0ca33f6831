"""The `room_returns` video data set: in each new room, a camera leaves its first pose and returns near it."""

from collections.abc import Sequence
from functools import cache

import attrs
import numpy as np
import torch
from attrs.validators import ge, le

from core.extension import TEST, TRAIN, VALIDATION, Clip, Dataset, VideoDataset
from core.plugin import hookimpl
from core.randomness import generator
from core.records import VideoFrames
from core.retrieval import LatentLayout
from plugins.datasets.rooms.cameras import WALL_MARGIN, look_at
from plugins.datasets.rooms.furnishing import Room, generate_room
from plugins.datasets.rooms.rendering import render_room
from plugins.datasets.rooms.sensor import Sensor

HORIZONTAL_FOV_DEGREES = 60.0


@attrs.frozen(kw_only=True)
class ReturnsConfig:
    """The number of rooms, and the distribution of their trajectories."""

    seed: int = attrs.field(default=0, validator=ge(0))
    train_rooms: int = attrs.field(default=1_000_000, validator=[ge(1), le(10**8)])
    held_out_rooms: int = attrs.field(default=128, validator=[ge(1), le(10**6)])
    # The fraction of trajectories that end offset from their first pose, so that copying a frame does not suffice.
    offset_share: float = attrs.field(default=0.85, validator=[ge(0), le(1)])
    # The fraction of training windows that are the returning chunk. Held-out windows always are.
    returning_share: float = attrs.field(default=0.7, validator=[ge(0), le(1)])


def sample_return_trajectory(
    random: np.random.Generator, room_size: np.ndarray, chunk_count: int, chunk_length: int, *, has_offset: bool
) -> np.ndarray:
    """Sample 1 + `chunk_count` * `chunk_length` camera-to-world poses that move and turn away, and then back.

    With `has_offset`, the last pose differs from the first by a small translation and rotation.
    """

    def sample_signed_angle(low: float, high: float) -> float:
        return random.choice([-1, 1]) * np.radians(random.uniform(low, high))

    def sample_translation(low: float, high: float) -> np.ndarray:
        azimuth = random.uniform(0, 2 * np.pi)
        return random.uniform(low, high) * np.array([np.cos(azimuth), np.sin(azimuth), random.normal(0, 0.15)])

    time = np.linspace(0, 1, 1 + chunk_count * chunk_length)
    excursion, drift = 1 - np.abs(2 * time - 1), has_offset * time
    start = room_size * (*random.uniform(0.2, 0.8, 2), 0) + (0, 0, random.uniform(1.1, 1.7))
    to_center = room_size / 2 - start
    yaw = np.arctan2(to_center[1], to_center[0]) + random.normal(0, 0.6)
    yaw = yaw + excursion * sample_signed_angle(15, 28) * chunk_count + drift * sample_signed_angle(4, 14)
    pitch = (
        np.radians(random.uniform(-22, 2))
        + excursion * sample_signed_angle(0, 6)
        + drift * sample_signed_angle(0, 6)
    )
    positions = (
        start
        + excursion[:, None] * sample_translation(0, 0.15 * chunk_count)
        + drift[:, None] * sample_translation(0.05, 0.3)
    )
    positions = positions.clip(WALL_MARGIN, room_size - WALL_MARGIN)
    forward = np.stack([np.cos(yaw), np.sin(yaw), np.tan(pitch)], -1)
    return look_at(positions, positions + forward, np.array([0, 0, 1.0]))


class RoomReturns(VideoDataset):
    """Leave-and-return videos of procedural rooms, with exact depth."""

    name = "room_returns"
    Config = ReturnsConfig

    def sizes(self) -> dict[str, int]:
        """Return the number of rooms in each split."""
        held_out_count = self.config.held_out_rooms
        return {TRAIN: self.config.train_rooms, VALIDATION: held_out_count, TEST: held_out_count}

    def clip(self, split: str, index: int) -> Clip:
        """Sample a trajectory of two to four chunks. The random key includes `split`, so splits share no room."""
        random, chunk_length = generator(self.config.seed, index, f"room_returns/{split}"), self.data.target_views
        room_size = np.exp(random.uniform(np.log((3.2, 3.2, 2.4)), np.log((7.0, 7.0, 3.2))))
        chunk_count = int(random.integers(2, 5))
        poses = sample_return_trajectory(
            random, room_size, chunk_count, chunk_length, has_offset=random.random() < self.config.offset_share
        )
        cameras = LatentLayout(spatial=1).cameras(
            torch.from_numpy(poses)[None], *self.data.image_size, horizontal_degrees=HORIZONTAL_FOV_DEGREES
        )
        is_returning = split != TRAIN or random.random() < self.config.returning_share
        first_target = 1 + chunk_length * (
            chunk_count - 1 if is_returning else int(random.integers(chunk_count - 1))
        )

        # A context sampler rejects many clips by their cameras alone, so the room is generated on first read.
        @cache
        def get_room() -> Room:
            return generate_room(random, room_size, poses[:, :3, 3])

        def read_frames(frame_indices: Sequence[int], image_size: tuple[int, int]) -> VideoFrames:
            radiance = render_room(get_room(), cameras.select(frame_indices).resized(*image_size))
            sensor = Sensor(
                1 / (get_room().environment["ambient"].item() + 0.4),
                exposure_std=0,
                vignetting=0,
                blur_sigma=0.6,
                noise_std=0.004,
            )
            noise_random = generator(self.config.seed, index, f"room_returns/{split}/{list(frame_indices)}")
            return VideoFrames(sensor.expose(noise_random, radiance.views), radiance.depth)

        return Clip(cameras, range(first_target, first_target + chunk_length), read_frames)


@hookimpl
def scene_state_datasets() -> list[type[Dataset]]:
    """Register the `room_returns` data set."""
    return [RoomReturns]
