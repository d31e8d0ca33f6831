"""Camera trajectories: orbits, forward-facing sweeps and forward motion."""

import math
from typing import NamedTuple

import numpy as np

from plugins.datasets.rooms.cameras import look_at
from plugins.datasets.scenes.sampling import compute_axis_rotations, compute_directions

UP = np.array([0, 0, 1.0])


class TrajectorySpec(NamedTuple):
    """What a layout needs to know about its cameras."""

    frame_count: int
    baseline: float  # the angle in radians between neighboring cameras, at the subject
    half_extent: float  # the tangent of half the field of view along the image's shorter side
    is_video: bool  # a smooth path, and not a few handheld photographs


def _sample_angular_offsets(
    random: np.random.Generator, spec: TrajectorySpec, max_span: float, grid_probability: float
) -> np.ndarray:
    """Return each camera's horizontal and vertical angle from the central one: a line, a grid or a spiral."""
    count, is_grid = spec.frame_count, random.random() < grid_probability
    indices = np.arange(count)
    if spec.is_video and is_grid:
        phases = np.sqrt(4 * math.pi * (indices + 1))
        steps = phases * np.exp(1j * phases) / math.tau
    elif is_grid:
        row, column = np.divmod(indices, math.ceil(math.sqrt(count)))
        steps = column + 0.8j * row
    elif spec.is_video:
        steps = indices + 0.8j * np.sin(indices / 3)
    else:
        steps = indices * np.exp(1j * random.normal(0, 0.15 if random.random() < 0.8 else 1.2))
    if not spec.is_video:
        steps = steps + random.normal(0, 0.35 * random.random(), (count, 2)) @ (1, 1j)
    steps = (steps - steps.mean()) * random.choice([-1, 1])
    return min(spec.baseline, max_span / max(1, np.ptp(steps.real))) * np.stack([steps.real, steps.imag], 1)


def _aim_cameras(
    random: np.random.Generator, spec: TrajectorySpec, positions: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return poses that look at `targets`, with the aiming error of a handheld camera unless it is a video."""
    error = 0 if spec.is_video else 0.25 * spec.half_extent * random.random() ** 2
    distances = np.linalg.norm(targets - positions, axis=1, keepdims=True)
    poses = look_at(positions, targets + distances * random.normal(0, error, positions.shape), UP)
    poses[:, :3, :3] @= compute_axis_rotations(2, random.normal(0, error, len(poses)))
    return poses


def sample_orbit(
    random: np.random.Generator, spec: TrajectorySpec, target: np.ndarray, distance: float, elevation: float
) -> np.ndarray:
    """Return camera-to-world poses `distance` meters from `target` and about `elevation` radians above it."""
    offsets = _sample_angular_offsets(random, spec, math.tau * math.cos(elevation), 0 if spec.is_video else 0.25)
    elevations = (elevation + offsets[:, 1]).clip(min(elevation, 0) - 0.02, 1.45)
    directions = compute_directions(random.uniform(0, math.tau) + offsets[:, 0] / math.cos(elevation), elevations)
    variation = 0 if spec.is_video else min(0.15, 0.6 * spec.baseline) * random.random()
    positions = target + distance * np.exp(random.normal(0, variation, (spec.frame_count, 1))) * directions
    shift = random.normal(0, 0 if spec.is_video else 0.15 * spec.half_extent * distance, 3)
    return _aim_cameras(random, spec, positions, target + shift)


def sample_sweep(
    random: np.random.Generator,
    spec: TrajectorySpec,
    position: np.ndarray,
    target: np.ndarray,
    *,
    grid_probability: float,
    height_range: tuple[float, float],
) -> np.ndarray:
    """Return forward-facing poses on a plane through `position`, with world z inside `height_range`."""
    offsets = _sample_angular_offsets(random, spec, 1.0 if spec.is_video else 1.6, grid_probability)
    axes = look_at(position[None], target, UP)[0, :3, :3]
    distance = np.linalg.norm(target - position)
    advance = offsets[:, :1] * random.normal(0, 0.3)
    positions = position + distance * np.hstack([offsets, advance]) @ axes.T
    positions[:, 2] = positions[:, 2].clip(*height_range)
    # The optical axes are parallel only as far as the views still overlap.
    parallelism = random.random() * min(1, 0.8 * spec.half_extent / (np.abs(offsets).max() + 1e-9))
    return _aim_cameras(random, spec, positions, target + parallelism * (positions - position))


def sample_forward_motion(
    random: np.random.Generator, spec: TrajectorySpec, start: np.ndarray, step_length: float
) -> np.ndarray:
    """Return poses that advance from `start` along about +y by `step_length` meters, looking ahead or aside."""
    progress = np.linspace(-0.5, 0.5, spec.frame_count)
    steps = step_length * compute_directions(math.pi / 2 + random.normal(0, 0.12) * progress, 0)
    positions = start + steps.cumsum(0) - steps[0]
    # Structure from motion cannot initialize from motion along the optical axis, so a video looks aside.
    mean_yaw = (
        random.choice([-0.5, 0.5]) if spec.is_video else random.normal(0, 0.1 if random.random() < 0.5 else 0.6)
    )
    yaw = mean_yaw + random.normal(0, 0.3 * spec.half_extent) * progress
    directions = compute_directions(math.pi / 2 + yaw, random.normal(-0.03, 0.2 * spec.half_extent))
    return _aim_cameras(random, spec, positions, positions + directions)
