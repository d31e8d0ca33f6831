"""Scenes under a sky: an orbit in a garden, a facade, a street and foliage."""

import math

import numpy as np

from plugins.datasets.rooms.cameras import sample_log_uniform
from plugins.datasets.scenes.assets import materials
from plugins.datasets.scenes.assets.meshes import get_cylinder, get_quad
from plugins.datasets.scenes.assets.shapes import sample_height_field, sample_sculpture
from plugins.datasets.scenes.assets.vegetation import sample_plant
from plugins.datasets.scenes.builder import SceneBuilder
from plugins.datasets.scenes.layouts.buildings import add_building
from plugins.datasets.scenes.layouts.illumination import sample_daylight
from plugins.datasets.scenes.layouts.layout import Layout
from plugins.datasets.scenes.layouts.objects import (
    CLUTTER,
    COARSE_RESOLUTION,
    SUBJECTS,
    add_random_object,
    sample_leaf_color,
)
from plugins.datasets.scenes.layouts.outdoor_objects import (
    add_bushes,
    add_fence,
    add_grass,
    add_ground,
    add_poles,
    add_tree_line,
    add_trees,
    add_vehicle,
)
from plugins.datasets.scenes.sampling import (
    compute_directions,
    sample_annulus,
    sample_color,
    sample_rotations,
)
from plugins.datasets.scenes.trajectories import TrajectorySpec, sample_forward_motion, sample_orbit, sample_sweep

NEAR_TREE_LEAF_COUNT = 1800


def _add_surroundings(builder: SceneBuilder, radius: float) -> None:
    """Add trees, bushes, buildings, fences and poles around the origin, beyond `radius` meters."""
    random = builder.random
    add_tree_line(builder, radius + 25)
    leaf_count = NEAR_TREE_LEAF_COUNT * (random.random() < 0.85)
    add_trees(builder, sample_annulus(random, random.integers(1, 8), radius + 3, radius + 22), leaf_count)
    count = random.integers(1, 12)
    positions = sample_annulus(random, count, radius + 1.5, radius + 10)
    add_bushes(builder, positions, random.uniform(0.5, (2, 2, 1.4), (count, 3)), 900)
    for position in sample_annulus(random, random.integers(5), radius + 16, radius + 60):
        with builder.use_frame(position):
            add_building(
                builder, random.uniform(4, 14), random.uniform(4, 8), int(random.integers(1, 6)), is_detailed=False
            )
    for position in sample_annulus(random, random.integers(3), radius + 1, radius + 8):
        with builder.use_frame(position, yaw=math.atan2(position[0], -position[1])):
            add_fence(builder, random.uniform(3, 12))
    if random.random() < 0.5:
        add_poles(builder, sample_annulus(random, 4, radius + 2, radius + 25))


def generate_garden(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Orbit a statue, machine or vehicle that stands on open ground."""
    random, is_vehicle = builder.random, builder.random.random() < 0.3
    radius = 1.7 if is_vehicle else sample_log_uniform(random, 0.35, 1.6)
    distance = radius * max(2.4, random.uniform(0.8, 1.8) / spec.half_extent)
    target = np.array([0, 0, 1.0 if is_vehicle else 0.85 * radius])
    poses = sample_orbit(random, spec, target, distance, 0.03 + 0.6 * random.random() ** 2.5)
    is_grass = random.random() < 0.5
    ground = add_ground(builder, is_grass)
    if is_grass and radius < 1:
        add_grass(builder, ground, sample_annulus(random, 14, radius, 1.5 * distance), 0.9)
    if random.random() < 0.5:
        pavement = builder.add_material(materials.PAVEMENT, sample_color(random, 0.3, 0.4))
        half_size = (*random.uniform(1.2, 3, 2) * radius, random.uniform(0.005, 0.08))
        builder.add_instances(get_cylinder(int(random.choice([4, 32]))), pavement, (0, 0, 0), half_size)
    add_random_object(
        builder, {add_vehicle: 1} if is_vehicle else SUBJECTS, np.zeros(3), 1 if is_vehicle else radius
    )
    for position in sample_annulus(random, random.integers(7), 1.5 * radius, 3 * distance):
        add_random_object(builder, CLUTTER, position, radius * random.uniform(0.1, 0.5))
    _add_surroundings(builder, distance)
    return Layout(poses, sample_daylight(random, target, 1.2 * distance), 0.15 * distance)


def _add_roadside(builder: SceneBuilder, half_length: float, width: float) -> None:
    """Furnish the strip |x| < `half_length`, -`width` < y < 0 of the frame."""
    random = builder.random

    def sample_positions(max_count: int) -> np.ndarray:
        return random.uniform((-half_length, -width, 0), (half_length, -0.5, 0), (random.integers(1, max_count), 3))

    if random.random() < 0.6:
        add_trees(builder, sample_positions(5), NEAR_TREE_LEAF_COUNT * (random.random() < 0.8))
    if random.random() < 0.6:
        positions = sample_positions(9) * (1, 0.4, 1)
        add_bushes(builder, positions, random.uniform(0.5, 1.5, positions.shape), 700)
    if random.random() < 0.6:
        add_poles(builder, np.linspace((-half_length, -0.9 * width, 0), (half_length, -0.9 * width, 0), 4))
    if random.random() < 0.3:
        with builder.use_frame((0, -random.uniform(0.3, 1) * width, 0), yaw=0):
            add_fence(builder, half_length * random.uniform(0.3, 1))
    for position in sample_positions(5)[1:]:
        with builder.use_frame((position[0], -width - 1, 0), yaw=random.normal(0, 0.06)):
            add_vehicle(builder)
    for position in sample_positions(6):
        add_random_object(builder, CLUTTER, position, random.uniform(0.3, 0.9))


def generate_facade(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Move sideways in front of a building with wings and neighbors."""
    random = builder.random
    half_width, floor_count = random.uniform(6, 18), int(random.integers(2, 6))
    half_height = 1.75 * floor_count + 1
    distance = max(7, half_height * sample_log_uniform(random, 0.5, 2) / spec.half_extent)
    position = distance * compute_directions(random.uniform(-0.8, 0.8) - math.pi / 2, 0) + (0, 0, 1.7)
    if random.random() < 0.15:
        position[2] = distance * random.uniform(0.2, 0.8)
    target = np.array([random.normal(0, 0.3 * half_width), 0, half_height * random.uniform(0.45, 1.1)])
    poses = sample_sweep(random, spec, position, target, grid_probability=0, height_range=(1, 1.4 * position[2]))
    add_ground(builder, random.random() < 0.3)
    with builder.use_frame((0, 6, 0), yaw=0):
        add_building(builder, half_width, 6, floor_count, is_detailed=True)
    for side in (-1, 1):
        if random.random() < 0.6:
            wing_half_width, is_courtyard = random.uniform(4, 10), random.random() < 0.3
            x = half_width + (5 if is_courtyard else wing_half_width + random.uniform(-1, 4))
            with builder.use_frame((side * x, random.uniform(0, 9), 0), yaw=-side * is_courtyard * math.pi / 2):
                add_building(builder, wing_half_width, 5, int(random.integers(1, 7)), is_detailed=True)
    _add_roadside(builder, half_width + 8, random.uniform(0.2, 0.5) * distance)
    lawn = builder.add_material(materials.NATURAL, sample_leaf_color(random))
    lawns = random.uniform((-30, -distance, 0.01), (30, 0, 0.06), (random.integers(4), 3))
    builder.add_instances(get_quad(), lawn, lawns, random.uniform(2, 9, lawns.shape), is_backdrop=True)
    add_tree_line(builder, distance + 25)
    return Layout(poses, sample_daylight(random, target * (1, 1, 0.5), 0.6 * distance + 6), 0.2 * distance)


def generate_street(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Move forwards along a road between buildings or trees."""
    random = builder.random
    road_half_width, step_length = random.uniform(2.5, 6), min(9 * spec.baseline, 2.5, 30 / spec.frame_count)
    start = np.array([random.uniform(-0.4, 0.4) * road_half_width, 0, random.uniform(1.2, 2.2)])
    poses = sample_forward_motion(random, spec, start, 0.5 * step_length if spec.is_video else step_length)
    add_ground(builder, random.random() < 0.5)
    asphalt = builder.add_material(materials.PAVEMENT, sample_color(random, 0.12, 0.5) * 0.6)
    builder.add_instances(get_quad(), asphalt, (0, 0, 0.01), (road_half_width, 300, 1), is_backdrop=True)
    if random.random() < 0.6:
        paint = builder.add_material(materials.PAVEMENT, (0.85, 0.85, 0.8))
        dashes = np.arange(-5, 90, random.uniform(3, 9))[:, None] * (0, 1, 0) + (random.normal(), 0, 0.013)
        builder.add_instances(get_quad(), paint, dashes, (0.08, random.uniform(0.5, 1.5), 1), is_backdrop=True)
    for side in (-1, 1):
        setback = random.uniform(2, 8)
        with builder.use_frame((side * (road_half_width + setback), 25, 0), yaw=-side * math.pi / 2):
            sidewalk = builder.add_material(materials.PAVEMENT, sample_color(random, 0.2, 0.45) * 0.8)
            builder.add_boxes(sidewalk, 0, 1 - setback, 0, (100, 1, 0.12))
            _add_roadside(builder, 22, setback)
            if random.random() < 0.3:
                positions = random.uniform((-50, 2, 0), (50, 10, 0), (14, 3))
                add_bushes(builder, positions, random.uniform(2, 6, positions.shape), 1000)
                continue
            edges = np.cumsum(random.uniform(10, 26, 6)) - 48
            for index, (middle, half_width) in enumerate(
                zip(edges[1:] - np.diff(edges) / 2, np.diff(edges) / 2, strict=True)
            ):
                with builder.use_frame((-side * middle, 5 + 2 * random.random(), 0), yaw=0):
                    add_building(
                        builder,
                        half_width * random.uniform(0.7, 1),
                        5,
                        int(random.integers(1, 6)),
                        is_detailed=index < 2,
                    )
    add_tree_line(builder, 70)
    return Layout(poses, sample_daylight(random, poses[-1, :3, 3] + (0, 8, 0), 16), 1)


def generate_foliage(builder: SceneBuilder, spec: TrajectorySpec) -> Layout:
    """Photograph plants and rocks from a forward-facing grid."""
    random = builder.random
    distance, target = random.uniform(0.7, 1.3) / spec.half_extent, np.array([0, 0, random.uniform(0.4, 1)])
    position = target + distance * compute_directions(-math.pi / 2, 0.9 * random.random() ** 1.5)
    poses = sample_sweep(random, spec, position, target, grid_probability=0.65, height_range=(0.3, math.inf))
    add_ground(builder, random.random() < 0.5)
    half_size = np.array([3, 3, random.uniform(0.05, 0.25)])
    soil = builder.add_material(materials.NATURAL, sample_color(random, 0.5) * 0.5, scale=0.4)
    builder.add_instances(sample_height_field(random), soil, half_size * (0, 0.3, 0.8), half_size, is_backdrop=True)
    grass = builder.add_material(materials.NATURAL, sample_leaf_color(random))
    add_grass(builder, grass, sample_annulus(random, random.integers(1, 6), 0.5, 4), 0.9)
    for species in range(random.integers(2, 5)):
        count, is_flower = random.integers(2, 7), species > 0 and random.random() < 0.35
        half_sizes = random.uniform(0.7, 1.3, (count, 3)) * (0.14 if is_flower else random.uniform(0.35, 0.9))
        centers = random.normal((0, 0.3 * species, 0), 0.45 + 0.2 * species, (count, 3))
        centers[:, 2] = (
            target[2] * random.uniform(0.8, 1.6, count)
            if is_flower
            else half_sizes[:, 2] * random.uniform(0.9, 1.6, count)
        )
        color = sample_color(random, 1, 0.7) if is_flower else sample_leaf_color(random)
        leaf = builder.add_material(materials.LEAF, color, scale=0.5)
        builder.add_instances(
            sample_plant(random), leaf, centers, half_sizes, sample_rotations(random, count, 0.35)
        )
    stone = builder.add_material(materials.NATURAL, sample_color(random, 0.3) * 0.7, scale=0.4)
    rocks = sample_annulus(random, random.integers(1, 6), 0.5, 4)
    builder.add_instances(
        sample_sculpture(random, COARSE_RESOLUTION), stone, rocks, random.uniform(0.2, 0.7, rocks.shape)
    )
    if random.random() < 0.3:
        with builder.use_frame((0, random.uniform(-0.5, 2), 0), yaw=random.normal(0, 0.4)):
            add_fence(builder, 4)
    _add_surroundings(builder, distance)
    return Layout(poses, sample_daylight(random, target, 2.5), 0.15 * distance)
