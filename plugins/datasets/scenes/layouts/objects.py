"""Compound objects. Each stands at the origin of the builder's frame, with a radius of 1 and a height of 2."""

import math
from collections.abc import Callable

import numpy as np

from plugins.datasets.scenes.assets import materials
from plugins.datasets.scenes.assets.meshes import Mesh, get_box, get_cylinder, get_superellipsoid, get_torus
from plugins.datasets.scenes.assets.shapes import (
    sample_height_field,
    sample_lattice,
    sample_sculpture,
    sample_vessel,
    sample_wire,
)
from plugins.datasets.scenes.assets.vegetation import sample_plant
from plugins.datasets.scenes.builder import SceneBuilder
from plugins.datasets.scenes.sampling import compute_axis_rotations, sample_color, sample_rotations, sample_weighted

# The grid resolutions of sculptures that fill the image, and of those in the background.
FINE_RESOLUTION, COARSE_RESOLUTION = 36, 16
# Rotations that turn z into x, y and z.
AXIS_ROTATIONS = np.stack([np.roll(np.eye(3), shift, 0) for shift in (1, 2, 0)])


def sample_leaf_color(random: np.random.Generator) -> np.ndarray:
    """Sample a gamma-encoded green, or sometimes an autumn color."""
    red = random.uniform(0.55, 0.95) if random.random() < 0.88 else random.uniform(1, 1.5)
    return random.uniform(0.28, 0.55) * np.array([red, 1, random.uniform(0.35, 0.7)])


def sample_primitive(random: np.random.Generator) -> Mesh:
    """Sample a low-polygon mesh: a box, wedge, cylinder, cone, ellipsoid, rounded box or torus."""
    meshes = (
        *(get_box(), get_box(), get_box(), get_box((1, 0.3)), get_cylinder(), get_cylinder(), get_cylinder(6)),
        *(get_cylinder(20, 0.4), get_superellipsoid(8), get_superellipsoid(8, 5), get_torus()),
    )
    return meshes[random.integers(len(meshes))]


def _add_standing_mesh(builder: SceneBuilder, mesh: Mesh, material: int, low: tuple, high: tuple) -> np.ndarray:
    half_size = builder.random.uniform(low, high)
    builder.add_instances(mesh, material, (0, 0, half_size[2]), half_size)
    return half_size


def _add_statue(builder: SceneBuilder, resolution: int = FINE_RESOLUTION) -> None:
    random, material = builder.random, builder.add_material(materials.GENERIC)
    half_size = _add_standing_mesh(
        builder, sample_sculpture(random, resolution), material, (0.45, 0.45, 0.6), (1, 1, 1)
    )
    if random.random() < 0.4:
        base_material = material if random.random() < 0.5 else builder.add_material(materials.GENERIC)
        _add_standing_mesh(builder, sample_primitive(random), base_material, (0.5, 0.5, 0.05), (0.9, 0.9, 0.25))
    for _ in range(random.integers(3) if resolution == FINE_RESOLUTION else 0):
        center = half_size * random.uniform((-0.5, -0.5, 0.4), (0.5, 0.5, 1.7))
        mesh, rotation = sample_sculpture(random, 24), sample_rotations(random, 1, 1.5)
        builder.add_instances(
            mesh, builder.add_material(materials.GENERIC), center, random.uniform(0.25, 0.55, 3), rotation
        )


def _add_lump(builder: SceneBuilder) -> None:
    _add_statue(builder, COARSE_RESOLUTION)


def _add_vessel(builder: SceneBuilder) -> None:
    radius, material = builder.random.uniform(0.3, 0.8), builder.add_material(materials.GENERIC)
    half_size = _add_standing_mesh(
        builder, sample_vessel(builder.random), material, (radius, radius, 0.35), (radius, radius, 1)
    )
    if builder.random.random() < 0.3:
        builder.add_instances(get_torus(), material, half_size * (0.9, 0, 1), (0.35, 0.35, 0.08), AXIS_ROTATIONS[1])


def _add_package(builder: SceneBuilder) -> None:
    material = builder.add_material(materials.PRINTED)
    _add_standing_mesh(builder, sample_primitive(builder.random), material, (0.3, 0.15, 0.3), (0.8, 0.7, 1))


def _add_stack(builder: SceneBuilder) -> None:
    random, count = builder.random, int(builder.random.integers(1, 6))
    half_sizes = random.uniform((0.6, 0.4, 0.02), (0.95, 0.7, 0.2), (count, 3))
    centers = random.normal(0, 0.07, (count, 3))
    centers[:, 2] = 2 * half_sizes[:, 2].cumsum() - half_sizes[:, 2]
    indices = [builder.add_material(materials.PRINTED) for _ in range(count)]
    builder.add_instances(
        get_box(), indices, centers, half_sizes, compute_axis_rotations(2, random.normal(0, 0.25, count))
    )


def _add_machine(builder: SceneBuilder) -> None:
    """Add a mirror-symmetric assembly of axis-aligned parts, each attached to the surface of an earlier one."""
    random = builder.random
    palette = [builder.add_material(materials.PAINT, scale=0.5) for _ in range(3)]
    palette.append(builder.add_material(materials.PAINT, np.full(3, 0.18)))
    half_size = _add_standing_mesh(
        builder, sample_primitive(random), palette[0], (0.3, 0.25, 0.3), (0.75, 0.5, 0.7)
    )
    parts = [(half_size * (0, 0, 1), half_size)]
    for _ in range(random.integers(5, 18)):
        parent_center, parent_size = parts[int(len(parts) * random.random() ** 2)]
        offset, axis = random.uniform(-1, 1, 3), random.integers(3)
        offset[axis] = math.copysign(1, offset[axis] + 0.5 * (axis == 2))
        center, half_size = parent_center + offset * parent_size, 0.03 * 14 ** random.random(3)
        rotation = (
            AXIS_ROTATIONS[axis] if random.random() < 0.8 else compute_axis_rotations(1, random.uniform(0, 3))
        )
        material = palette[random.integers(4)]
        builder.add_instances(
            sample_primitive(random), material, [center, center * (1, -1, 1)], half_size, rotation
        )
        parts.append((center, np.abs(rotation) @ half_size))


def add_potted_plant(builder: SceneBuilder) -> None:
    """Add a plant in a vessel."""
    random, material = builder.random, builder.add_material(materials.GENERIC)
    pot_height = (
        2 * _add_standing_mesh(builder, sample_vessel(random), material, (0.33, 0.33, 0.2), (0.33, 0.33, 0.4))[2]
    )
    half_size, leaf = (
        random.uniform((0.6, 0.6, 0.45), (1, 1, 0.8)),
        builder.add_material(materials.LEAF, sample_leaf_color(random)),
    )
    builder.add_instances(sample_plant(random), leaf, (0, 0, 0.6 * pot_height + half_size[2]), half_size)


def _add_pile(builder: SceneBuilder) -> None:
    """Add a mound of near-identical items, such as fruit."""
    random, count = builder.random, int(builder.random.integers(8, 45))
    mesh = get_superellipsoid(6) if random.random() < 0.6 else sample_primitive(random)
    half_size = random.uniform(0.75, 1.1, 3) / math.sqrt(count)
    centers = random.normal(0, 0.42, (count, 3)).clip(-0.9, 0.9)
    centers[:, 2] = half_size[2] + random.random(count) * (0.9 - np.hypot(*centers[:, :2].T)).clip(0)
    material = builder.add_material(materials.GENERIC, sample_color(random, 1, 0.4), scale=0.4)
    brightness = random.uniform(0.75, 1.1, count)
    builder.add_instances(
        mesh, material, centers, half_size, sample_rotations(random, count, 1), brightness=brightness
    )


def _add_lattice(builder: SceneBuilder) -> None:
    material = builder.add_material(materials.PAINT)
    half_size = _add_standing_mesh(
        builder, sample_lattice(builder.random), material, (0.4, 0.3, 0.4), (0.9, 0.7, 1)
    )
    if builder.random.random() < 0.6:
        builder.add_boxes(builder.add_material(materials.GENERIC), 0, 0, half_size[2], half_size * (1, 1, 0.04))


def _add_wire(builder: SceneBuilder) -> None:
    material = builder.add_material(materials.PAINT)
    _add_standing_mesh(builder, sample_wire(builder.random), material, (0.7, 0.7, 0.25), (1.2, 1.2, 0.9))


def _add_cloth(builder: SceneBuilder) -> None:
    material = builder.add_material(materials.GENERIC)
    _add_standing_mesh(builder, sample_height_field(builder.random), material, (0.8, 0.8, 0.08), (1.3, 1.3, 0.3))


type ObjectWeights = dict[Callable[[SceneBuilder], None], float]

SUBJECTS: ObjectWeights = {
    **{_add_statue: 6, _add_machine: 4, _add_vessel: 1.5, add_potted_plant: 2, _add_package: 1},
    **{_add_pile: 1.5, _add_lattice: 1.5, _add_wire: 0.5},
}
CLUTTER: ObjectWeights = {
    **{_add_lump: 3, _add_package: 5, _add_stack: 3, _add_vessel: 2.5, _add_wire: 1.5, add_potted_plant: 1},
    **{_add_machine: 0.6, _add_lattice: 0.7, _add_cloth: 0.7, _add_pile: 0.3},
}


def add_random_object(builder: SceneBuilder, weights: ObjectWeights, position: np.ndarray, radius: float) -> None:
    """Add an object sampled by `weights`, standing at `position` with a random yaw and the given `radius`."""
    with builder.use_frame(position, radius):
        sample_weighted(builder.random, weights)(builder)
