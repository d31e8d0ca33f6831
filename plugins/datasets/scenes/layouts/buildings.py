"""Buildings with recessed windows, repeated ornaments and roofs."""

import math

import numpy as np

from plugins.datasets.scenes.assets import materials
from plugins.datasets.scenes.assets.meshes import get_box, get_cylinder, get_superellipsoid
from plugins.datasets.scenes.assets.shapes import sample_sculpture
from plugins.datasets.scenes.builder import SceneBuilder
from plugins.datasets.scenes.layouts.objects import COARSE_RESOLUTION, sample_primitive
from plugins.datasets.scenes.sampling import sample_color


def add_building(
    builder: SceneBuilder, half_width: float, half_depth: float, floor_count: int, *, is_detailed: bool
) -> None:
    """Add a building centered on the frame's origin. `is_detailed` adds ornaments to the facade that faces -y."""
    random = builder.random
    wall = builder.add_material(materials.MASONRY, sample_color(random, 0.55, 0.45))
    trim = (
        builder.add_material(materials.MASONRY, sample_color(random, 0.2, 0.5)) if random.random() < 0.7 else wall
    )
    glass = builder.add_material(materials.GLASS, random.uniform(0.1, 0.4) * np.array([0.9, 0.97, 1.05]))
    floor_height, bay_width, recess = random.uniform((2.8, 2, 0.06), (4.2, 4, 0.4))
    opening_width, opening_height = random.uniform((0.3, 0.4), (0.75, 0.7))
    height, levels = floor_count * floor_height, np.arange(floor_count + 1) * floor_height
    builder.add_boxes(glass, 0, 0, height / 2, (half_width - recess, half_depth - recess, height / 2))
    spandrel = (1 - opening_height) * floor_height / 2
    builder.add_boxes(wall, 0, 0, levels, (half_width, half_depth, spandrel))
    relief = 0.002 if random.random() < 0.6 else random.uniform(0.05, 0.25)
    for yaw, half_length, distance in ((math.pi / 2, half_depth, half_width), (0, half_width, half_depth)):
        bay_count = max(1, round(2 * half_length / bay_width))
        pier = (1 - opening_width) * half_length / bay_count
        piers = np.linspace(pier - half_length, half_length - pier, bay_count + 1)
        with builder.use_frame((0, 0, 0), yaw=yaw):
            y = distance - recess + np.array([-2 * (distance - recess), 0])
            builder.add_boxes(wall, piers, y, height / 2, (pier, recess + relief, height / 2))
    if random.random() < 0.6:
        cornices = levels[1:] if random.random() < 0.5 else height + spandrel
        overhang = random.uniform(0.1, 0.45)
        builder.add_boxes(
            trim, 0, 0, cornices, (half_width + overhang, half_depth + overhang, random.uniform(0.06, 0.2))
        )
    _add_roof(builder, wall, np.array([half_width, half_depth, height + spandrel]))
    if is_detailed:
        window = np.array([(piers[1] - piers[0]) / 2 - pier, recess, floor_height / 2 - spandrel])
        with builder.use_frame((0, -half_depth, 0), yaw=0):
            _add_ornaments(builder, trim, piers, levels[:-1] + floor_height / 2, window)


def _add_roof(builder: SceneBuilder, wall: int, corner: np.ndarray) -> None:
    """Add a roof, chimneys and towers above the walls, whose upper corner is `corner`."""
    random = builder.random
    roof = builder.add_material(materials.MASONRY, 0.6 * sample_color(random, 0.6, 0.35))
    half_height, eaves = random.uniform(0.6, 2.6), corner * (0, 0, 1)
    if random.random() < 0.7:
        mesh = get_box(((1, 0), (0.6, 0), (0, 1), (0.8, 0.6))[random.integers(4)])
        builder.add_instances(mesh, roof, eaves + np.array([0, 0, half_height]), (*(corner[:2] + 0.3), half_height))
    count = random.integers(6)
    centers = corner * random.uniform((-0.9, -0.85, 1), (0.9, 0.5, 1), (count, 3))
    builder.add_instances(
        get_box(), wall, centers, random.uniform((0.25, 0.25, 1), (0.9, 0.9, 1 + 2 * half_height), (count, 3))
    )
    if random.random() < 0.2:
        radius, cap_height = random.uniform((1.2, 1), (3, 3.5))
        bases = corner * np.array([(-1, -1, 0.6), (1, -1, 0.6)])
        builder.add_instances(get_cylinder(8), wall, bases, (radius, radius, 0.6 * corner[2]))
        cap, lift = (get_cylinder(20, 0), cap_height) if random.random() < 0.6 else (get_superellipsoid(8), 0)
        builder.add_instances(cap, roof, bases * (1, 1, 2) + (0, 0, lift), (1.1 * radius, 1.1 * radius, cap_height))


def _add_ornaments(
    builder: SceneBuilder, trim: int, piers: np.ndarray, rows: np.ndarray, window: np.ndarray
) -> None:
    """Decorate the facade y = 0. Windows of half size `window` lie between `piers`, at the heights `rows`."""
    random, columns = builder.random, (piers[1:] + piers[:-1]) / 2
    half_width, recess, half_height = window
    frame, bar = builder.add_material(materials.WALL, sample_color(random, 0.2)), random.uniform(0.025, 0.06)
    bars = (columns[:, None] + half_width * np.linspace(-0.95, 0.95, random.integers(2, 5))).ravel()
    builder.add_boxes(frame, bars, recess, (rows[0] + rows[-1]) / 2, (bar, 0.04, np.ptp(rows) / 2 + half_height))
    bars = (rows[:, None] + half_height * np.linspace(-0.95, 0.95, random.integers(2, 6))).ravel()
    builder.add_boxes(frame, 0, recess, bars, (piers[-1], 0.035, bar))
    if random.random() < 0.7:
        sills = (rows[:, None] + (half_height + 0.08) * np.array([-1, 1])).ravel()
        builder.add_boxes(trim, columns, 0, sills, (half_width + 0.15, random.uniform(0.05, 0.2), 0.08))
    if random.random() < 0.25:
        shutters = (columns[:, None] + (half_width + 0.2) * np.array([-1, 1])).ravel()
        builder.add_boxes(builder.add_material(materials.PAINT), shutters, 0, rows, (0.2, 0.05, half_height))
    if random.random() < 0.3:
        x, z, depth = columns[random.random(len(columns)) < 0.4], rows[1:4] - half_height, random.uniform(0.6, 1.3)
        builder.add_boxes(trim, x, -depth / 2, z, (1.4 * half_width, depth / 2, 0.08))
        builder.add_boxes(frame, x, -depth, z + 1, (1.4 * half_width, 0.03, 0.03))
        balusters = (x[:, None] + half_width * np.linspace(-1.4, 1.4, 6)).ravel()
        builder.add_boxes(frame, balusters, -depth, z + 0.5, (0.03, 0.03, 0.5))
    if random.random() < 0.4:
        _add_portico(
            builder, trim, piers[max(0, len(piers) // 2 - 2) :][:4], rows[: random.integers(1, 3)][-1] + half_height
        )
    for _ in range(random.integers(3)):
        mesh = sample_sculpture(random, COARSE_RESOLUTION) if random.random() < 0.6 else sample_primitive(random)
        centers = piers[:12, None] * (1, 0, 0) + (0, -0.1, random.choice(rows) + random.uniform(-1.5, 1.5))
        material = trim if random.random() < 0.6 else builder.add_material(materials.PRINTED, scale=0.5)
        builder.add_instances(mesh, material, centers, random.uniform(0.2, (0.6, 0.5, 1)))


def _add_portico(builder: SceneBuilder, material: int, columns: np.ndarray, height: float) -> None:
    """Add steps, columns at the x coordinates `columns`, and a pediment in front of the facade y = 0."""
    depth, radius = builder.random.uniform((1, 0.18), (3.5, 0.45))
    middle, half_width = columns.mean(), np.ptp(columns) / 2 + 0.7
    builder.add_instances(
        get_cylinder(),
        material,
        columns[:, None] * (1, 0, 0) + (0, -depth, height / 2),
        (radius, radius, height / 2),
    )
    builder.add_boxes(material, middle, -depth / 2, height + 0.3, (half_width, depth / 2 + 0.5, 0.3))
    builder.add_instances(
        get_box((0, 1)), material, (middle, -depth / 2, height + 1.3), (half_width, depth / 2 + 0.6, 0.7)
    )
    steps = np.arange(5)[:, None]
    builder.add_instances(
        get_box(),
        material,
        (middle, 0, 0.72) - steps * (0, 0, 0.16),
        (half_width, depth + 0.6, 0.08) + steps * (0.3, 0.3, 0),
    )
