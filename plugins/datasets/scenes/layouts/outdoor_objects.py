"""Trees, vehicles, fences, poles and ground, at their real sizes in meters."""

import numpy as np

from plugins.datasets.rooms.cameras import sample_log_uniform
from plugins.datasets.scenes.assets import materials
from plugins.datasets.scenes.assets.meshes import get_box, get_cylinder, get_quad, get_superellipsoid
from plugins.datasets.scenes.assets.shapes import sample_height_field
from plugins.datasets.scenes.assets.vegetation import sample_branches, sample_crown, sample_grass
from plugins.datasets.scenes.builder import SceneBuilder
from plugins.datasets.scenes.layouts.objects import AXIS_ROTATIONS, sample_leaf_color, sample_primitive
from plugins.datasets.scenes.sampling import sample_annulus, sample_color, sample_rotations

GROUND_HALF_SIZE = 400


def add_ground(builder: SceneBuilder, is_grass: bool) -> int:
    """Add the plane z = 0, sometimes with distant hills, and return its material."""
    random = builder.random
    color = sample_leaf_color(random) if is_grass else sample_color(random, 0.25, 0.4) * 0.75
    material = builder.add_material(materials.NATURAL if is_grass else materials.PAVEMENT, color)
    builder.add_instances(
        get_quad(), material, (0, 0, 0), (GROUND_HALF_SIZE, GROUND_HALF_SIZE, 1), is_backdrop=True
    )
    if random.random() < 0.4:
        hill = builder.add_material(materials.NATURAL, sample_leaf_color(random), scale=40)
        half_sizes = random.uniform((100, 100, 6), (170, 170, 35), (5, 3))
        centers = sample_annulus(random, 5, 320, 400) + half_sizes * (0, 0, 0.98)
        builder.add_instances(sample_height_field(random), hill, centers, half_sizes, is_backdrop=True)
    return material


def add_grass(builder: SceneBuilder, material: int, positions: np.ndarray, radius: float) -> None:
    """Add a patch of grass of the given `radius` at each row of `positions`."""
    half_size, rotations = (
        radius * np.array([1, 1, builder.random.uniform(0.05, 0.2)]),
        sample_rotations(builder.random, len(positions)),
    )
    builder.add_instances(
        sample_grass(builder.random), material, positions + half_size * (0, 0, 1), half_size, rotations
    )


def add_bushes(builder: SceneBuilder, positions: np.ndarray, half_sizes: np.ndarray, leaf_count: int) -> None:
    """Add a crown of leaves around a dark core above each row of `positions`."""
    random, count = builder.random, len(positions)
    leaf = builder.add_material(materials.NATURAL, sample_leaf_color(random), scale=0.8 * half_sizes.mean())
    centers, brightness = positions + half_sizes * (0, 0, 0.6), random.uniform(0.75, 1.15, count)
    mesh, rotations = sample_crown(random, leaf_count), sample_rotations(random, count)
    builder.add_instances(mesh, leaf, centers, half_sizes, rotations, brightness=brightness)
    builder.add_instances(get_superellipsoid(4), leaf, centers, 0.38 * half_sizes, rotations, brightness=0.4)


def add_trees(builder: SceneBuilder, positions: np.ndarray, leaf_count: int) -> None:
    """Add trees of one species at `positions`. With a `leaf_count` of 0 they are bare."""
    random, count = builder.random, len(positions)
    half_sizes = (
        random.uniform(0.7, 1.3, (count, 1)) * random.uniform(2, 5) * np.array([1, 1, random.uniform(0.9, 1.7)])
    )
    bark = builder.add_material(materials.NATURAL, random.uniform(0.2, 0.45) * np.array([1, 0.9, 0.75]), scale=0.5)
    if leaf_count == 0 or leaf_count > 1000:
        centers, rotations = positions + half_sizes * (0, 0, 0.98), sample_rotations(random, count)
        builder.add_instances(sample_branches(random), bark, centers, half_sizes * (0.75, 0.75, 1), rotations)
    else:
        builder.add_rods(bark, positions, positions + half_sizes * (0, 0, 1), 0.06 * half_sizes.mean())
    if leaf_count:
        add_bushes(builder, positions + half_sizes * (0, 0, 0.85), half_sizes, leaf_count)


def add_tree_line(builder: SceneBuilder, min_radius: float) -> None:
    """Add distant trees and thickets around the origin, beyond `min_radius` meters."""
    random, count = builder.random, int(builder.random.integers(4, 40))
    positions = sample_annulus(random, count, min_radius, 3 * min_radius)
    add_bushes(builder, positions, random.uniform((3, 3, 2), (9, 9, 9), (count, 3)), 450)


def add_vehicle(builder: SceneBuilder) -> None:
    """Add a car or a truck along the frame's x axis."""
    random = builder.random
    paint = builder.add_material(materials.PAINT._replace(gloss_probability=0.8), scale=0.8)
    glass, rubber = (builder.add_material(style, np.full(3, 0.14)) for style in (materials.GLASS, materials.WALL))
    length, width, height, wheel = random.uniform((1.9, 0.8, 0.3, 0.3), (2.8, 1, 0.5, 0.45))
    body = get_superellipsoid(8, 6) if random.random() < 0.7 else get_box()
    builder.add_instances(body, paint, (0, 0, 0.8 * wheel + height), (length, width, height))
    cabin, top = np.array([random.uniform(0.3, 0.65) * length, 0.92 * width, 0.28]), 0.7 * wheel + 2 * height
    shift = random.uniform(-0.25, 0.25) * length
    builder.add_instances(get_box((0.7, 0.85)), glass, (shift, 0, top + cabin[2]), cabin)
    builder.add_boxes(paint, shift, 0, top + 2 * cabin[2], cabin * (0.72, 0.87, 0.1))
    hubs = np.array([(x * length, y * width, wheel) for x in (-0.6, 0.6) for y in (-0.9, 0.9)])
    builder.add_instances(get_cylinder(), rubber, hubs, (wheel, wheel, 0.12), AXIS_ROTATIONS[1])
    trim = builder.add_material(materials.GENERIC, sample_color(random, 0.3), scale=0.2)
    builder.add_instances(get_cylinder(), trim, hubs, (0.6 * wheel, 0.6 * wheel, 0.13), AXIS_ROTATIONS[1])
    details = random.uniform((-length, -width, wheel), (length, width, top), (12, 3))
    details[:6, 0], details[6:, 1] = 0.95 * length * np.sign(details[:6, 0]), 0.95 * width * np.sign(details[6:, 1])
    builder.add_instances(sample_primitive(random), trim, details, random.uniform(0.03, 0.2, (12, 3)))
    if random.random() < 0.3:
        cargo = np.array([0.55 * length, 1.05 * width, random.uniform(0.3, 1)])
        builder.add_boxes(builder.add_material(materials.GENERIC), -0.5 * length, 0, top + cargo[2], cargo)


def add_fence(builder: SceneBuilder, half_length: float) -> None:
    """Add a picket fence or a railing along the frame's x axis."""
    random, material = builder.random, builder.add_material(materials.PAINT, sample_color(builder.random, 0.4))
    height, spacing = random.uniform(0.8, 1.9), max(sample_log_uniform(random, 0.12, 1.5), half_length / 50)
    post = (sample_log_uniform(random, 0.012, 0.06), 0.02, height / 2)
    builder.add_boxes(material, np.arange(-half_length, half_length, spacing), 0, height / 2, post)
    builder.add_boxes(
        material, 0, 0.02, height * np.linspace(0.95, 0.2, random.integers(2, 5)), (half_length, 0.015, 0.025)
    )


def add_poles(builder: SceneBuilder, positions: np.ndarray) -> None:
    """Add a pole at each row of `positions`, with signs on them or sagging cables between them."""
    random, material = (
        builder.random,
        builder.add_material(materials.PAINT, sample_color(builder.random, 0.2) * 0.6),
    )
    tops = positions + np.array([0, 0, random.uniform(2.5, 8)])
    builder.add_rods(material, positions, tops, random.uniform(0.035, 0.12))
    sign, half_size = (
        builder.add_material(materials.PRINTED, scale=0.4),
        random.uniform((0.2, 0.03, 0.1), (0.6, 0.15, 0.45)),
    )
    builder.add_instances(sample_primitive(random), sign, tops, half_size, sample_rotations(random, len(tops)))
    fractions = np.linspace(0, 1, 7)[:, None]
    for _ in range(random.integers(4)):
        curves = tops[:-1, None] + fractions * np.diff(tops, axis=0)[:, None]
        curves[..., 2:] -= random.uniform(0.1, 0.8) + random.uniform(1, 4) * fractions * (1 - fractions)
        builder.add_rods(material, curves[:, :-1], curves[:, 1:], random.uniform(0.01, 0.03))
