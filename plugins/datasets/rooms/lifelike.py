"""Rooms with the hard cases of real captures: thin and near objects, decals, sunlight and reflections."""

import math

import numpy as np

from plugins.datasets.rooms import furniture
from plugins.datasets.rooms.cameras import sample_forward_trajectory, sample_trajectory
from plugins.datasets.rooms.furnishing import FurnitureSpec, Room, compute_yaw_axes, generate_room
from plugins.datasets.rooms.solids import FLOOR_INDEX, SHELL_SOLID_COUNT

# A repeated entry is sampled more often.
THIN_FURNITURE = (
    *[FurnitureSpec(furniture.generate_chair)] * 3,
    *[FurnitureSpec(furniture.generate_cluster)] * 2,
    FurnitureSpec(furniture.generate_shelves, is_against_wall=True),
    FurnitureSpec(furniture.generate_window, is_against_wall=True),
)
_EXTRA_FURNITURE = (*THIN_FURNITURE, FurnitureSpec(furniture.generate_doorway, has_wall_material=True))
_FOREGROUND_FURNITURE = (
    *furniture.FLOOR_FURNITURE,
    *[furniture.generate_chair] * 5,
    *[furniture.generate_cluster] * 3,
)


def generate_lifelike_room(random: np.random.Generator, frame_count: int) -> tuple[Room, np.ndarray]:
    """Return a room and `frame_count` camera-to-world poses inside it."""
    room_size = np.exp(random.uniform(np.log((2.8, 2.8, 2.3)), np.log((10, 10, 3.6))))
    poses = (sample_forward_trajectory if random.random() < 0.45 else sample_trajectory)(
        random, room_size, frame_count
    )
    items = [_EXTRA_FURNITURE[index] for index in random.integers(len(_EXTRA_FURNITURE), size=random.integers(7))]

    # Uniform placement rarely puts an item near the camera or on its optical axis, so some are placed there.
    origin, forward = poses[frame_count // 2, :3, 3] * (1, 1, 0), poses[frame_count // 2, :2, 2]
    axes = compute_yaw_axes(math.atan2(-forward[0], forward[1]))
    for _ in range(random.integers(4)):
        generate_parts = _FOREGROUND_FURNITURE[random.integers(len(_FOREGROUND_FURNITURE))]
        distance = random.uniform(0.5, 2.5)
        position = origin + (0.5 * distance * random.normal(), distance, 0) @ axes
        items.append(FurnitureSpec(generate_parts, (position, compute_yaw_axes(random.uniform(0, 2 * math.pi)))))
    if random.random() < 0.3:
        position = origin + (0.25 * random.normal(), random.uniform(-0.2, 1.2), 0) @ axes
        pose = position, compute_yaw_axes(0.35 * random.normal()) @ axes
        items.append(FurnitureSpec(furniture.generate_doorway, pose, has_wall_material=True))
    room = generate_room(random, room_size, poses[:, :3, 3], items, camera_margin=random.uniform(0.2, 0.5))
    _randomize_appearance(random, room)
    return room, poses


def _randomize_appearance(random: np.random.Generator, room: Room) -> None:
    """Desaturate the materials of `room` in place, and add decals, reflections, sunlight and ambient occlusion."""
    materials, environment, count = room.materials, room.environment, len(room.materials)
    # Real furnishings share a few hues, so most of their edges are luminance edges.
    tint, desaturation = 1 + random.normal(0.08, 0.12) * np.array([1, 0, -1.3]), random.random() ** 0.5
    weights = desaturation * (random.random((count, 1)) < 0.85)
    for name in ("base_color", "pattern_color"):
        materials[name] += weights * (materials[name].mean(1, keepdims=True) * tint - materials[name])
    is_shell, is_floor = np.arange(count) < SHELL_SOLID_COUNT, np.arange(count) == FLOOR_INDEX
    has_decals = random.random(count) < np.where(is_shell, 0.15, 0.45)
    materials["decal_probability"] = has_decals * random.uniform(0.2, 0.9, count) ** 2
    is_reflective = random.random(count) < np.where(is_floor, 0.3, 0.08 * ~is_shell)
    materials["reflectance"] = is_reflective * random.uniform(0.02, 0.15, count)
    sun = np.array([*random.normal(size=2), random.uniform(0.4, 1.2)])
    environment["sun"] = sun / np.linalg.norm(sun) * random.uniform(0.4, 2) * (random.random() < 0.3)
    environment["corner_occlusion"], environment["ambient_variation"] = (
        random.uniform(0.05, 0.5),
        random.uniform(0, 0.6),
    )
