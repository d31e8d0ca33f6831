"""Scenes without a sky: a room, an orbit around a tabletop, a studio and a heap of objects."""

import math

import numpy as np

from plugins.datasets.rooms.cameras import sample_log_uniform
from plugins.datasets.rooms.furnishing import Room, generate_room
from plugins.datasets.rooms.lifelike import THIN_FURNITURE, generate_lifelike_room
from plugins.datasets.rooms.solids import BOX, CYLINDER, FLOOR_INDEX, SHELL_SOLID_COUNT
from plugins.datasets.scenes.assets import materials
from plugins.datasets.scenes.assets.meshes import get_box, get_cylinder, get_quad, get_superellipsoid
from plugins.datasets.scenes.assets.shapes import sample_height_field, sample_sculpture
from plugins.datasets.scenes.builder import SceneBuilder
from plugins.datasets.scenes.layouts.illumination import sample_indoor_light, sample_studio_light
from plugins.datasets.scenes.layouts.layout import Layout
from plugins.datasets.scenes.layouts.objects import (
    CLUTTER,
    COARSE_RESOLUTION,
    SUBJECTS,
    add_potted_plant,
    add_random_object,
)
from plugins.datasets.scenes.sampling import (
    compute_directions,
    sample_annulus,
    sample_color,
    sample_rotations,
)
from plugins.datasets.scenes.trajectories import TrajectorySpec, sample_orbit, sample_sweep


def _add_room(builder: SceneBuilder, room: Room, clutter_count: int) -> None:
    """Add the solids of a room from the `rooms` data set with new materials, and clutter on its level surfaces."""
    random, solids = builder.random, room.solids
    kinds, centers, half_sizes, axes = (solids[name] for name in ("kind", "center", "half_size", "axes"))
    base_colors, emissions = (room.materials[name] for name in ("base_color", "emission"))
    # Walls, partitions and doorways that share a base color share a material.
    by_color: dict[bytes, int] = {}
    for index, (color, emission) in enumerate(zip(base_colors, emissions, strict=True)):
        if color.tobytes() not in by_color:
            style = (
                materials.FLOOR
                if index == FLOOR_INDEX
                else materials.WALL
                if index < SHELL_SOLID_COUNT
                else materials.FURNITURE
            )
            style = materials.PRINTED if index >= SHELL_SOLID_COUNT and random.random() < 0.15 else style
            new_color = sample_color(random, 0.3, 0.72) if style is materials.WALL else sample_color(random, 0.65)
            by_color[color.tobytes()] = builder.add_material(style, new_color, emission=2 * emission)
    indices = np.array([by_color[color.tobytes()] for color in base_colors])[solids["material"]]
    is_shell = np.arange(len(solids)) < SHELL_SOLID_COUNT
    is_rounded = (random.random(len(solids)) < 0.25) & (half_sizes.min(1) > 0.08) & (half_sizes.max(1) < 1.2)
    is_box, is_ellipsoid = (kinds == BOX) & ~is_shell, (kinds != BOX) & (kinds != CYLINDER)
    for mesh, mask in (
        (get_box(), is_shell),
        (get_box(), is_box & ~is_rounded),
        (get_superellipsoid(8, 5), is_box & is_rounded),
        (get_cylinder(14), kinds == CYLINDER),
        (get_superellipsoid(6), is_ellipsoid & ~is_rounded),
        (sample_sculpture(random, COARSE_RESOLUTION), is_ellipsoid & is_rounded),
    ):
        rotations = axes[mask].transpose(0, 2, 1)
        builder.add_instances(
            mesh, indices[mask], centers[mask], half_sizes[mask], rotations, is_backdrop=mask is is_shell
        )

    tops = centers[:, 2] + half_sizes[:, 2]
    areas = half_sizes[:, :2].prod(1).clip(max=0.6) * (kinds == BOX) * (axes[:, 2, 2] > 0.999) * (tops < 1.6)
    for index in random.choice(len(solids), clutter_count, p=areas / areas.sum()):
        position = centers[index] + (half_sizes[index] * (*random.uniform(-0.8, 0.8, 2), 1)) @ axes[index]
        add_random_object(builder, CLUTTER, position, random.uniform(0.08, 0.45 if index == FLOOR_INDEX else 0.25))
    size = 2 * centers[FLOOR_INDEX] * (1, 1, 0)
    if random.random() < 0.4:
        add_random_object(
            builder, {add_potted_plant: 1}, size * random.uniform(0.1, 0.9, 3), random.uniform(0.4, 0.8)
        )
    _add_fixtures(builder, size + np.array([0, 0, 2 * centers[0, 2]]))


def _add_fixtures(builder: SceneBuilder, size: np.ndarray) -> None:
    """Add baseboards, ceiling lights, beams, pipes and small wall fittings to a room of the given `size`."""
    random = builder.random
    if random.random() < 0.5:
        light = builder.add_material(materials.WALL, (1, 1, 0.95), emission=5)
        x, y = (np.linspace(0, length, random.integers(3, 6))[1:-1] for length in size[:2])
        builder.add_boxes(light, x, y, size[2], random.uniform((0.06, 0.06, 0.01), (0.5, 0.3, 0.06)))
    for _ in range(random.integers(4)):
        fitting, count = builder.add_material(materials.GENERIC, scale=0.2), random.integers(2, 10)
        centers, half_sizes = size * random.random((count, 3)), 0.02 * 10 ** random.random((count, 3))
        rows, wall_axes, long_axes = (
            np.arange(count),
            random.integers(2, size=count),
            random.integers(3, size=count),
        )
        half_sizes[rows, long_axes] *= np.where(random.random(count) < 0.25, 12, 1)
        centers[rows, wall_axes] = size[wall_axes] * random.integers(2, size=count)
        half_sizes[rows, wall_axes] = random.uniform(0.005, 0.08, count)
        builder.add_instances(get_box(), fitting, centers, half_sizes)
    if random.random() < 0.7:
        baseboard = builder.add_material(materials.WALL)
        builder.add_boxes(baseboard, (0, size[0]), size[1] / 2, 0, (0.015, size[1] / 2, 0.09))
        builder.add_boxes(baseboard, size[0] / 2, (0, size[1]), 0, (size[0] / 2, 0.015, 0.09))


def _furnish_around(random: np.random.Generator, size: np.ndarray, empty_positions: np.ndarray) -> Room:
    extras = [THIN_FURNITURE[index] for index in random.integers(len(THIN_FURNITURE), size=random.integers(2, 7))]
    return generate_room(random, size, empty_positions, extras, camera_margin=0.45)


def generate_interior(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Move through a furnished room with bare walls."""
    random = builder.random
    if spec.is_video:
        size = random.uniform((4.5, 4.5, 2.5), (6.5, 6.5, 3.2))
        orbit = spec._replace(baseline=0.7 * spec.baseline)
        poses = sample_orbit(random, orbit, size * (0.5, 0.5, 0) + (0, 0, 0.95), 0.3 * size[:2].min(), 0.3)
        room = _furnish_around(random, size, poses[:, :3, 3])
    else:
        room, poses = generate_lifelike_room(random, spec.frame_count)
        size = 2 * np.array([*room.solids["center"][FLOOR_INDEX, :2], room.solids["center"][0, 2]])
    _add_room(builder, room, int(random.integers(20, 30) if spec.is_video else random.integers(4, 36)))
    lamp_position = size * random.uniform((0.05, 0.05, 0.4), 0.95)
    return Layout(
        poses, sample_indoor_light(random, size * (0.5, 0.5, 0.3), 0.65 * size.max(), lamp_position), 0.15
    )


def _add_subjects(builder: SceneBuilder, spec: TrajectorySpec, max_clutter_radius: float) -> None:
    """Add a subject of radius 1 at the frame's origin, and smaller objects around it."""
    random = builder.random
    add_random_object(builder, SUBJECTS, np.zeros(3), 1)
    clutter_count = 9 if spec.is_video else int(14 * random.random() ** 1.5)
    for position in sample_annulus(random, clutter_count, 1.2, max_clutter_radius):
        add_random_object(builder, CLUTTER, position, random.uniform(0.25, 0.75))


def generate_tabletop(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Orbit an object that stands on a table or on the floor of a room."""
    random = builder.random
    radius, table_height = (
        sample_log_uniform(random, 0.08, 0.3),
        random.uniform(0.4, 0.9) * (random.random() < 0.75 or spec.is_video),
    )
    distance = radius * max(2.4, random.uniform(0.9, 1.9) / spec.half_extent)
    size = random.uniform((2, 2, 2.2), (5, 5, 2.8)) + distance * np.array([3, 3, 1.5])
    base = size * (0.5, 0.5, 0) + (0, 0, table_height)
    target = base + np.array([0, 0, 0.75 * radius])
    poses = sample_orbit(
        random,
        spec,
        target,
        distance,
        random.uniform(0.25, 0.6) if spec.is_video else 0.05 + random.random() ** 1.5,
    )
    _add_room(builder, _furnish_around(random, size, np.vstack([poses[:, :3, 3], base, base * (1, 1, 0)])), 8)
    with builder.use_frame(base):
        half_size = np.append(radius * random.uniform(2.2, 6, 2), 0.02)
        if table_height:
            wood = builder.add_material(materials.FURNITURE._replace(plain_probability=0.25), scale=0.6)
            builder.add_instances(
                get_box() if random.random() < 0.7 else get_cylinder(48), wood, (0, 0, -0.02), half_size
            )
            legs = 0.65 * half_size[:2, None] * (-1, 1)
            builder.add_boxes(
                wood, legs[0], legs[1], -table_height / 2 - 0.01, (0.025, 0.025, table_height / 2 - 0.01)
            )
        if random.random() < 0.45:
            mat, center = (
                builder.add_material(materials.GENERIC, scale=radius),
                (*random.normal(0, 0.4 * radius, 2), 0.001),
            )
            builder.add_instances(
                get_quad(), mat, center, 0.55 * half_size, sample_rotations(random, 1), is_backdrop=True
            )
        with builder.use_frame((0, 0, 0), radius):
            _add_subjects(builder, spec, 0.9 * half_size[:2].min() / radius)
    illumination = sample_indoor_light(random, base, 5 * radius + 0.2, base + random.normal((0, 0, 1.2), 0.5))
    return Layout(poses, illumination, 0.2 * distance)


def generate_studio(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Orbit objects before a black or overexposed background."""
    random, radius = builder.random, 0.15
    distance, target = (
        radius * max(2.4, random.uniform(0.8, 1.5) / spec.half_extent),
        np.array([0, 0, 0.8 * radius]),
    )
    poses = sample_orbit(random, spec, target, distance, random.uniform(0.1, 0.9))
    with builder.use_frame((0, 0, 0), radius):
        _add_subjects(builder, spec, 1.8)
        if spec.is_video or random.random() < 0.7:
            color = np.full(3, random.choice([0.08, 0.9])) if random.random() < 0.5 and not spec.is_video else None
            support = builder.add_material(materials.FURNITURE, color, scale=5)
            half_size = (*[sample_log_uniform(random, 1.5, 5)] * 2, 0.1)
            builder.add_instances(
                get_box() if random.random() < 0.6 else get_cylinder(48),
                support,
                (0, 0, -0.1),
                half_size,
                is_backdrop=True,
            )
    return Layout(poses, sample_studio_light(random, target, 3 * radius), 0.2 * distance)


def generate_heap(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Photograph many overlapping objects on cloth before a wall, from a forward-facing grid."""
    random = builder.random
    distance, target = max(1.1, random.uniform(0.35, 0.7) / spec.half_extent), np.array([0, 0, 0.2])
    position = target + distance * compute_directions(random.normal(-math.pi / 2, 0.3), random.uniform(0.1, 0.9))
    poses = sample_sweep(random, spec, position, target, grid_probability=0.6, height_range=(0.1, math.inf))
    with builder.use_frame((0, 0, 0), yaw=0):
        floor, wall = builder.add_material(materials.FLOOR, scale=0.5), builder.add_material(materials.FURNITURE)
        builder.add_instances(get_quad(), floor, (0, 0, 0), 30, is_backdrop=True)
        builder.add_instances(
            get_box(), wall, (0, sample_log_uniform(random, 1.2, 6), 0), (30, 0.1, 30), is_backdrop=True
        )
    if random.random() < 0.5:
        cloth, half_size = (
            builder.add_material(materials.GENERIC, scale=0.3),
            random.uniform((0.7, 0.7, 0.03), (1.5, 1.2, 0.1)),
        )
        builder.add_instances(sample_height_field(random), cloth, half_size * (0, 0, 0.9), half_size)
    for index in range(random.integers(10, 26)):
        x, y = random.normal(0, (0.45, 0.35))
        height = max(0, y + 0.2) * random.uniform(0, 0.7)
        add_random_object(
            builder, SUBJECTS if index < 3 else CLUTTER, np.array([x, y, height]), random.uniform(0.1, 0.28)
        )
    return Layout(
        poses, sample_indoor_light(random, target, 1.5, position + random.normal(0, 0.4, 3)), 0.2 * distance
    )
