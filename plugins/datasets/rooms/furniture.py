"""Generators of furniture, each of which yields the solids of one random item."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from plugins.datasets.rooms.solids import BOX, CYLINDER, ELLIPSOID


class Part(NamedTuple):
    """One solid of an item, in meters, in a frame on the floor under the item whose y axis points forwards."""

    kind: int
    center: Sequence[float] | np.ndarray
    half_size: Sequence[float] | np.ndarray
    has_own_material: bool = False
    axes: np.ndarray = np.eye(3)


type PartGenerator = Callable[[np.random.Generator], Iterator[Part]]


def _sample_axes(random: np.random.Generator, angle_std: float) -> np.ndarray:
    return Rotation.from_rotvec(random.normal(0, angle_std, 3)).as_matrix()


def _generate_table(random: np.random.Generator) -> Iterator[Part]:
    width, depth, height = random.uniform((0.3, 0.25, 0.4), (0.9, 0.5, 0.9))
    yield Part(BOX if random.random() < 0.75 else CYLINDER, (0, 0, height), (width, depth, 0.03))
    for side in (-0.7, 0.7):
        yield Part(BOX, (side * width, 0, height / 2), (0.03, depth * random.uniform(0.1, 0.7), height / 2))
    for _ in range(random.integers(3)):
        half_size = random.uniform(0.05, 0.22, 3)
        yield Part(
            int(random.integers(3)), (random.uniform(-0.7, 0.7) * width, 0, height + half_size[2]), half_size, True
        )


def _generate_seat(random: np.random.Generator) -> Iterator[Part]:
    width, depth, height = random.uniform((0.25, 0.25, 0.4), (1.1, 0.5, 0.55))
    yield Part(BOX, (0, 0, height / 2), (width, depth, height / 2))
    yield Part(BOX, (0, -depth, height), (width, 0.1, height))
    if width > 0.5:
        yield Part(
            ELLIPSOID, (random.uniform(-0.6, 0.6) * width, 0.2 - depth, height + 0.15), (0.25, 0.12, 0.2), True
        )


def _generate_cabinet(random: np.random.Generator) -> Iterator[Part]:
    width, depth, height = random.uniform((0.25, 0.15, 0.25), (1.0, 0.4, 1.1))
    yield Part(BOX, (0, 0, height), (width, depth, height))
    if random.random() < 0.6:
        yield Part(BOX, (0, depth, height * 1.1), (0.8 * width, 0.01, height * random.uniform(0.2, 0.8)), True)


def _generate_bed(random: np.random.Generator) -> Iterator[Part]:
    width, depth, height = random.uniform((0.45, 0.7, 0.005), (1.0, 1.1, 0.35))
    yield Part(BOX, (0, 0, height), (width, depth, height))


def _generate_lamp(random: np.random.Generator) -> Iterator[Part]:
    radius, height = random.uniform((0.12, 0.5), (0.4, 1.8))
    yield Part(CYLINDER, (0, 0, height / 2), (0.04, 0.04, height / 2))
    yield Part(int(random.choice([ELLIPSOID, CYLINDER])), (0, 0, height), (radius, radius, radius), True)


def _generate_primitive(random: np.random.Generator) -> Iterator[Part]:
    half_size = random.uniform(0.12, 0.5, 3)
    yield Part(int(random.integers(3)), (0, 0, half_size[2]), half_size)


def generate_partition(random: np.random.Generator) -> Iterator[Part]:
    """Yield a floor-to-ceiling partition or pillar."""
    yield Part(BOX, (0, 0, 2), (random.uniform(0.06, 0.3), random.uniform(0.15, 1.4), 2))


def generate_wall_panel(random: np.random.Generator) -> Iterator[Part]:
    """Yield a frame and the inset panel of a painting, screen or wall cabinet."""
    width, height, elevation = random.uniform((0.15, 0.15, 1.0), (0.8, 0.9, 1.9))
    depth = 0.02 if random.random() < 0.75 else random.uniform(0.1, 0.2)
    yield Part(BOX, (0, 0, elevation), (width, depth, height))
    yield Part(BOX, (0, 0.005, elevation), (0.85 * width, depth, 0.85 * height), True)


def generate_chair(random: np.random.Generator) -> Iterator[Part]:
    """Yield a seat, a backrest, thin legs and sometimes armrests."""
    width, height, leg_radius = random.uniform((0.18, 0.4, 0.012), (0.3, 0.7, 0.035))
    yield Part(BOX, (0, 0, height), (width, width, 0.03))
    yield Part(
        BOX, (0, -width, height + 0.35), (width, 0.02, random.uniform(0.04, 0.25)), axes=_sample_axes(random, 0.08)
    )
    for side in (-width, width):
        yield Part(
            CYLINDER,
            (side, width, height / 2),
            (leg_radius, leg_radius, height / 2),
            axes=_sample_axes(random, 0.1),
        )
        yield Part(CYLINDER, (side, -width, height / 2 + 0.2), (leg_radius, leg_radius, height / 2 + 0.2))
        if leg_radius > 0.024:
            yield Part(
                BOX, (side, 0, height + 0.2), (leg_radius, width, leg_radius), axes=_sample_axes(random, 0.1)
            )


def generate_shelves(random: np.random.Generator) -> Iterator[Part]:
    """Yield shelves with small objects on them."""
    width, depth = random.uniform((0.3, 0.1), (0.9, 0.22))
    for elevation in np.arange(random.uniform(0.3, 1), 2, random.uniform(0.35, 0.6)):
        yield Part(BOX, (0, 0, elevation), (width, depth, 0.015))
        for _ in range(random.integers(3)):
            half_size = random.uniform(0.04, 0.14, 3)
            yield Part(
                int(random.integers(3)),
                (random.uniform(-0.9, 0.9) * width, 0, elevation + half_size[2]),
                half_size,
                True,
            )


def generate_cluster(random: np.random.Generator) -> Iterator[Part]:
    """Yield a rod and a cluster of tilted solids: a plant or a chandelier."""
    radius, elevation, kind = (
        random.uniform(0.12, 0.35),
        random.uniform(0.2, 2.1),
        int(random.choice([BOX, ELLIPSOID])),
    )
    yield Part(
        CYLINDER, (0, 0, elevation / 2 if elevation < 1.6 else elevation + 1), (0.02, 0.02, min(elevation / 2, 1))
    )
    for _ in range(random.integers(3, 9)):
        center = (0, 0, elevation) + radius * random.uniform(-1, 1, 3)
        yield Part(
            kind, center, radius * random.uniform((0.3, 0.1, 0.05), (1, 0.5, 0.4)), axes=_sample_axes(random, 1.5)
        )


def generate_window(random: np.random.Generator) -> Iterator[Part]:
    """Yield a pane and its mullions."""
    width, height = random.uniform((0.4, 0.4), (1.2, 1.0))
    yield Part(BOX, (0, 0, 1.4), (width, 0.01, height), True)
    for x in np.linspace(-width, width, random.integers(2, 5)):
        yield Part(BOX, (x, 0.04, 1.4), (0.03, 0.04, height))


def generate_doorway(random: np.random.Generator) -> Iterator[Part]:
    """Yield the wall segments, jambs and lintel around an opening."""
    opening_width, wall_width, thickness = random.uniform((0.4, 0.5, 0.05), (1.0, 2.5, 0.3))
    for side in (-1, 1)[: 1 + (random.random() < 0.7)]:
        yield Part(BOX, (side * (opening_width + wall_width), 0, 2), (wall_width, thickness, 2))
        yield Part(BOX, (side * opening_width, 0, 1), (0.05, thickness + 0.02, 1.05), True)
    yield Part(BOX, (0, 0, 3.1), (opening_width, thickness, 1))


# A repeated entry is sampled more often.
FLOOR_FURNITURE: tuple[PartGenerator, ...] = (
    *(_generate_table, _generate_table, _generate_seat, _generate_seat, _generate_cabinet, _generate_cabinet),
    *(_generate_bed, _generate_lamp, _generate_primitive, generate_partition),
)
