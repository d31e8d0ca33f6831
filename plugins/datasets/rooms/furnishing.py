"""Generates a random room around camera positions. The world is in meters, with z up and the floor at 0."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plugins.datasets.rooms.furniture import FLOOR_FURNITURE, PartGenerator, generate_partition, generate_wall_panel
from plugins.datasets.rooms.materials import MATERIAL, sample_material
from plugins.datasets.rooms.ray_tracing import ENVIRONMENT, LIGHT
from plugins.datasets.rooms.solids import BOX, SHELL_SOLID_COUNT, SOLID

# The default least distance from a camera to furniture, in meters.
CAMERA_MARGIN = 0.55


class Room(NamedTuple):
    """The ray tracer's input: arrays of `SOLID`, `MATERIAL`, `LIGHT` and one `ENVIRONMENT`."""

    solids: np.ndarray
    materials: np.ndarray
    lights: np.ndarray
    environment: np.ndarray


class FurnitureSpec(NamedTuple):
    """An item to generate. `pose` is its floor position and its axes as rows, or None to sample them."""

    generate_parts: PartGenerator
    pose: tuple[np.ndarray, np.ndarray] | None = None
    is_against_wall: bool = False
    has_wall_material: bool = False


def generate_room(
    random: np.random.Generator,
    room_size: np.ndarray,
    camera_positions: np.ndarray,
    extra_furniture: Sequence[FurnitureSpec] = (),
    camera_margin: float = CAMERA_MARGIN,
) -> Room:
    """Furnish the box from 0 to `room_size`, with no item within `camera_margin` meters of a camera position."""
    wall_material = sample_material(random, plain_probability=0.7, is_pale=True)
    materials = [
        *(
            wall_material if random.random() < 0.75 else sample_material(random, plain_probability=0.4)
            for _ in range(4)
        ),
        sample_material(random, plain_probability=0.2),
        sample_material(random, plain_probability=0.85, is_pale=True),
    ]
    solids = []
    for face in range(SHELL_SOLID_COUNT):
        center, half_size = room_size / 2, room_size / 2 + 0.1
        center[face // 2], half_size[face // 2] = (room_size[face // 2] + 0.1 if face % 2 else -0.1), 0.1
        solids.append((BOX, center, half_size, np.eye(3), face))

    item_count = int(random.uniform(0.7, 1.8) * (room_size[0] + room_size[1]))
    generators = [FLOOR_FURNITURE[index] for index in random.integers(len(FLOOR_FURNITURE), size=item_count)]
    items = [FurnitureSpec(generate, has_wall_material=generate is generate_partition) for generate in generators]
    items += [FurnitureSpec(generate_wall_panel, is_against_wall=True)] * random.integers(2, 10)
    for item in [*items, *extra_furniture]:
        parts = list(item.generate_parts(random))
        position, axes = item.pose or _sample_pose(random, room_size, parts[0].half_size[1], item.is_against_wall)
        centers, half_sizes = (
            np.array([part.center for part in parts]),
            np.array([part.half_size for part in parts]),
        )
        distances = (np.abs(((camera_positions - position) @ axes.T)[:, None] - centers) - half_sizes).max(-1)
        if distances.min() < camera_margin:
            continue
        item_material_index = len(materials)
        materials.append(
            wall_material if item.has_wall_material else sample_material(random, plain_probability=0.4)
        )
        for part, center in zip(parts, position + centers @ axes, strict=True):
            if part.has_own_material:
                emission = 1.5 * (random.random() < 0.12)
                materials.append(sample_material(random, plain_probability=0.15, emission=emission))
            material_index = len(materials) - 1 if part.has_own_material else item_material_index
            solids.append((part.kind, center, part.half_size, part.axes @ axes, material_index))

    lights = [
        (
            room_size * random.uniform((0.1, 0.1, 0.6), 0.92),
            random.uniform(0.85, 1.1, 3) * random.uniform(0.15, 0.8),
        )
        for _ in range(2)
    ]
    environment = np.array([(random.uniform(0.35, 0.8), (0, 0, 0), 0, 0)], ENVIRONMENT)
    return Room(np.array(solids, SOLID), np.array(materials, MATERIAL), np.array(lights, LIGHT), environment)


def _sample_pose(
    random: np.random.Generator, room_size: np.ndarray, half_depth: float, is_against_wall: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Sample an item's floor position and axes. Half of the free-standing items also have their back to a wall."""
    position = room_size * (*random.uniform(0.05, 0.95, 2), 0)
    wall_index = int(random.integers(4))
    yaw = wall_index * math.pi / 2
    if is_against_wall or random.random() < 0.5:
        axis = 1 - wall_index % 2
        position[axis] = half_depth if wall_index in (0, 3) else room_size[axis] - half_depth
    elif random.random() < 0.5:
        yaw = random.uniform(0, 2 * math.pi)
    return position, compute_yaw_axes(yaw)


def compute_yaw_axes(yaw: float) -> np.ndarray:
    """Return, as rows, the axes of a frame that is rotated about z by `yaw` radians."""
    cosine, sine = math.cos(yaw), math.sin(yaw)
    return np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
