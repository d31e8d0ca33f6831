"""Random camera trajectories and intrinsics inside a room."""

import math

import numpy as np

# The least distance from a camera to a wall, the floor or the ceiling, in meters.
WALL_MARGIN = 0.35


def sample_log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    """Sample a number in [`low`, `high`] whose logarithm is uniform."""
    return math.exp(random.uniform(math.log(low), math.log(high)))


def sample_trajectory(random: np.random.Generator, room_size: np.ndarray, frame_count: int) -> np.ndarray:
    """Sample camera-to-world poses that look across a room of `room_size` meters: a video, or separate images."""
    while True:
        midpoint = room_size * (*random.uniform(0.1, 0.9, 2), 0) + (0, 0, random.uniform(1.0, 1.8))
        target = room_size * (*random.uniform(0, 1, 2), 0) + (0, 0, random.uniform(0.1, 1.7))
        distance = float(np.linalg.norm(target - midpoint))
        if distance > 1.3:
            break
    time = np.linspace(-0.5, 0.5, frame_count)[:, None]
    length = distance * sample_log_uniform(random, 0.06, 0.9)
    direction = random.normal(size=3) * (1, 1, 0.2)
    positions = midpoint + length * time * direction / np.linalg.norm(direction)
    # A fixed target gives an orbit, and one that follows the camera gives a translation. The second term pans.
    targets = target + (positions - midpoint) * random.uniform(0, 1)
    targets += distance * time * random.normal(size=3) * (0.35, 0.35, 0.12)
    if random.random() < 0.6:
        curvature = time**2 - 0.1
        positions += length * curvature * random.normal(size=3) * (0.6, 0.6, 0.25)
        targets += distance * curvature * random.normal(size=3) * 0.3
        jitter_std = 0.015
    else:
        positions += length * random.normal(size=(frame_count, 3)) * (0.15, 0.15, 0.08)
        jitter_std = random.uniform(0.02, 0.15)
    targets += distance * jitter_std * random.normal(size=(frame_count, 3))
    positions = positions.clip(WALL_MARGIN, room_size - WALL_MARGIN)
    up = (0, 0, 1) + random.normal(size=3) * 0.05 + random.normal(size=(frame_count, 3)) * jitter_std / 2
    return look_at(positions, targets, up)


def sample_forward_trajectory(random: np.random.Generator, room_size: np.ndarray, frame_count: int) -> np.ndarray:
    """Sample camera-to-world poses of a handheld camera that advances through a room while it turns."""
    while True:
        start, end = room_size[:2] * random.uniform(0.05, 0.95, (2, 2))
        if (distance := float(np.linalg.norm(end - start))) > 0.5 * room_size[:2].max():
            break
    time = np.linspace(0, 1, frame_count)
    length, azimuth = distance * sample_log_uniform(random, 0.08, 0.55), math.atan2(*(end - start)[::-1])
    heading = azimuth + random.normal() * 0.5 + random.normal() * 0.6 * (time - 0.5)
    steps = np.stack([np.cos(heading), np.sin(heading), 0.05 * random.normal(size=frame_count)], 1)
    steps *= length / frame_count * random.uniform(0.7, 1.3, (frame_count, 1))
    positions = np.append(start, random.uniform(0.9, 1.7)) + steps.cumsum(0)
    positions = positions.clip(WALL_MARGIN, room_size - WALL_MARGIN)
    jitter_std = sample_log_uniform(random, 0.004, 0.08)
    yaw = azimuth + random.normal() * 0.25 + random.normal() * 0.6 * (time - 0.5)
    yaw, pitch = yaw + jitter_std * random.normal(size=frame_count), 0.05 - 0.8 * random.random() ** 2.5
    forward = np.stack([np.cos(yaw), np.sin(yaw), pitch + jitter_std * random.normal(size=frame_count)], 1)
    up = (0, 0, 1) + random.normal(size=(frame_count, 3)) * jitter_std / 2
    return look_at(positions, positions + forward, up)


def look_at(positions: np.ndarray, targets: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Return camera-to-world poses with OpenCV axes at `positions`, facing `targets`, with -y towards `up`."""
    forward = targets - positions
    right = np.cross(forward, up)
    axes = np.stack([right, np.cross(forward, right), forward], -1)
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = axes / np.linalg.norm(axes, axis=1, keepdims=True), positions
    return poses


def sample_intrinsics(random: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Sample intrinsics with a field of view of 45 to 100 degrees, fx != fy and an off-center principal point."""
    focal_length = max(height, width) / 2 / math.tan(math.radians(random.uniform(45, 100)) / 2)
    cx, cy = (width, height) * random.normal(0.5, 0.015, 2)
    return np.array([[focal_length, 0, cx], [0, focal_length * random.uniform(0.95, 1.3), cy], [0, 0, 1]])
