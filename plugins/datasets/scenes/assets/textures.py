"""A bank of periodic, mip-mapped textures, each generated on first use.

A texture has no color of its own. Its channels are signed deviations in luminance and along two chroma axes,
which a material maps to RGB.
"""

import math
from collections.abc import Callable
from functools import cache

import cv2
import numpy as np

from core.randomness import generator
from plugins.datasets.rooms.cameras import sample_log_uniform
from plugins.datasets.scenes.sampling import sample_fractal_noise

TEXTURE_SIZE_LOG2 = 8
TEXTURE_SIZE = 1 << TEXTURE_SIZE_LOG2
VARIANT_COUNT = 24
# A channel is stored in 8 bits as TEXEL_ZERO + TEXEL_SCALE * value, at these bit offsets of an int32.
TEXEL_ZERO, TEXEL_SCALE, CHANNEL_SHIFTS = 128, 42, (0, 21, 10)
# The index of each mip level's first texel, from full size to 1 x 1, followed by the total texel count.
MIP_OFFSETS = np.cumsum([0] + [(TEXTURE_SIZE >> level) ** 2 for level in range(TEXTURE_SIZE_LOG2 + 1)])

_X, _Y = (np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE][::-1].astype(np.float32) + 0.5) / TEXTURE_SIZE


def _generate_noise(random: np.random.Generator) -> np.ndarray:
    """Gaussian noise with a power-law spectrum: plaster, asphalt, soil, cloud."""
    exponent, min_frequency = random.uniform(0.7, 1.5), sample_log_uniform(random, 1.5, 8)
    return np.dstack([sample_fractal_noise(random, TEXTURE_SIZE, exponent, 1, min_frequency) for _ in range(3)])


def _generate_veins(random: np.random.Generator) -> np.ndarray:
    """Level sets of smooth noise: wood grain, marble, cracks, camouflage."""
    anisotropy = sample_log_uniform(random, 1, 12)
    field = sample_fractal_noise(random, TEXTURE_SIZE, random.uniform(1.6, 2.4), anisotropy, 2)
    waves = np.sin(field[..., None] * random.uniform(1, 5) * (1, 1, 0.5) + random.uniform(0, math.tau, 3))
    profile = (waves, np.tanh(8 * waves), 2 * np.abs(waves) ** 0.4)[random.integers(3)]
    return profile + random.uniform(0.1, 0.6) * sample_fractal_noise(random, TEXTURE_SIZE, 1, anisotropy)[..., None]


def _draw_shapes(random: np.random.Generator, count: int, min_radius: float, max_radius: float) -> np.ndarray:
    """Draw overlapping polygons whose radii, in texels, have the scale-invariant density radius ** -3."""
    radii = (random.uniform(max_radius**-2, min_radius**-2, count) ** -0.5)[:, None]
    corner_count, is_aligned = random.choice([3, 4, 4, 12, 12]), random.random() < 0.35
    angles = (np.arange(corner_count) + 0.5) * math.tau / corner_count
    aspect = sample_log_uniform(random, 0.03, 1) ** random.random((count, 1))
    yaw = random.integers(2, size=(count, 1)) * math.pi / 2 if is_aligned else random.uniform(0, 7, (count, 1))
    outlines = radii * (np.cos(angles) + 1j * aspect * np.sin(angles)) * np.exp(1j * yaw)
    outlines += random.uniform(0, TEXTURE_SIZE, (count, 2)).view(complex)
    # Copies of the polygons that cross a border make the texture periodic.
    shifts = TEXTURE_SIZE * np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])[:, None]
    polygons = np.stack([outlines.real, outlines.imag], -1)[:, None] + shifts
    indices, copies = ((polygons.max(2) > 0) & (polygons.min(2) < TEXTURE_SIZE)).all(-1).nonzero()
    colors = random.normal(TEXEL_ZERO, TEXEL_SCALE, (count, 3))[indices].clip(0, 255).tolist()
    image = np.full((TEXTURE_SIZE, TEXTURE_SIZE, 3), TEXEL_ZERO, np.uint8)
    for polygon, color in zip((16 * polygons[indices, copies]).astype(np.int32), colors, strict=True):
        cv2.fillConvexPoly(image, polygon, color, cv2.LINE_AA, 4)
    return (image.astype(np.float32) - TEXEL_ZERO) / TEXEL_SCALE


def _generate_dead_leaves(random: np.random.Generator) -> np.ndarray:
    """The dead-leaves model of natural images: occluding shapes of all sizes."""
    min_radius = sample_log_uniform(random, 3.5, 14)
    return _draw_shapes(random, int(36_000 / min_radius**2) + 100, min_radius, 110)


def _generate_marks(random: np.random.Generator) -> np.ndarray:
    """Sparse marks on a uniform background: labels, scratches, stains."""
    return 1.5 * _draw_shapes(random, int(sample_log_uniform(random, 8, 120)), random.uniform(3, 14), 70)


def _generate_tiles(random: np.random.Generator) -> np.ndarray:
    """Rectangular cells with joints: bricks, tiles, planks."""
    column_count = int(random.choice([2, 4, 6, 8]))
    row_count = column_count * int(random.choice([1, 1, 2, 3, 4]))
    row, y = np.divmod(_Y * row_count, 1)
    row_shifts = (np.zeros(row_count), np.arange(row_count) % 2 / 2, random.random(row_count))[random.integers(3)]
    column, x = np.divmod((_X * column_count + row_shifts[row.astype(int)]) % column_count, 1)
    cells = random.normal(0, random.uniform(0.1, 0.9), (row_count, column_count, 3))
    joint_distance = TEXTURE_SIZE * np.minimum(
        np.minimum(x, 1 - x) / column_count, np.minimum(y, 1 - y) / row_count
    )
    return _draw_joints(random, cells[row.astype(int), column.astype(int)], joint_distance)


def _generate_cells(random: np.random.Generator) -> np.ndarray:
    """A Voronoi diagram with joints: paving, gravel, scales."""
    count = int(random.integers(5, 24))
    column, row = (_X * count).astype(int), (_Y * count).astype(int)
    neighbors = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
    cell_indices = np.stack([(row + y) % count * count + (column + x) % count for x, y in neighbors])
    sites = random.random((count * count, 2), np.float32).view(np.complex64)[cell_indices, 0]
    offsets = (neighbors @ (1, 1j)).astype(np.complex64)[:, None, None] - (_X * count % 1 + 1j * (_Y * count % 1))
    distances = np.abs(sites + offsets)
    nearest = distances.argmin(0)[None]
    first = distances.min(0)
    np.put_along_axis(distances, nearest, np.inf, 0)
    colors = random.normal(0, 0.8, (count * count, 3))[np.take_along_axis(cell_indices, nearest, 0)[0]]
    return _draw_joints(random, colors, (distances.min(0) - first) * TEXTURE_SIZE / count / 2)


def _draw_joints(random: np.random.Generator, cells: np.ndarray, joint_distance: np.ndarray) -> np.ndarray:
    """Blend a joint color over `cells` where `joint_distance`, in texels, is small."""
    coverage = (random.uniform(0.9, 2) - joint_distance).clip(0, 1)[..., None]
    return cells + coverage * (np.array([random.choice([-2.8, -2.8, 2]), 0, 0]) - cells)


def _generate_repeats(random: np.random.Generator) -> np.ndarray:
    """Exactly repeating stripes, plaids and motifs, whose matching costs have several minima."""
    repeat_count = int(random.choice([2, 4, 8]))
    period = TEXTURE_SIZE // repeat_count
    if random.random() < 0.4:
        motif = _draw_shapes(random, int(random.integers(4, 30)), 35, 100)
        motif = 1.3 * cv2.resize(motif, (period, period), interpolation=cv2.INTER_AREA)
    else:
        boundaries = np.sort(random.uniform(0, period, random.integers(2, 7)))
        stripes = random.normal(size=(len(boundaries) + 1, 3))[boundaries.searchsorted(np.arange(period))]
        motif = stripes[None] + (random.random() < 0.4) * stripes[:, None]
    return np.tile(motif, (repeat_count, repeat_count, 1))


def _generate_print(random: np.random.Generator) -> np.ndarray:
    """Panels with lines of glyphs: packaging, books, posters, screens."""
    image = _draw_shapes(random, int(random.integers(3, 25)), 25, 120)
    for _ in range(random.integers(4, 10)):
        stroke, line_count = int(sample_log_uniform(random, 1, 7)), int(random.integers(1, 7))
        glyphs = random.random((line_count, 8, int(random.integers(4, 30)), 4)) < 0.6
        glyphs[:, 5:], glyphs[..., 3] = False, False
        glyphs &= random.random((line_count, 1, glyphs.shape[2], 1)) < 0.85
        mask = glyphs.reshape(8 * line_count, -1).repeat(stroke, 0).repeat(stroke, 1)
        top, left = random.integers(TEXTURE_SIZE - 40, size=2)
        panel = image[top : top + mask.shape[0], left : left + mask.shape[1]]
        panel[mask[: panel.shape[0], : panel.shape[1]]] = random.choice([-2.8, 2.5]), *random.normal(size=2)
    return image[::-1]


TEXTURE_FAMILIES: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "noise": _generate_noise,
    "veins": _generate_veins,
    "dead_leaves": _generate_dead_leaves,
    "marks": _generate_marks,
    "tiles": _generate_tiles,
    "cells": _generate_cells,
    "repeats": _generate_repeats,
    "print": _generate_print,
}


def pack_mipmaps(texture: np.ndarray) -> np.ndarray:
    """Return the packed texels of all mip levels of a `TEXTURE_SIZE` x `TEXTURE_SIZE` x 3 texture."""
    levels = [(TEXEL_ZERO + TEXEL_SCALE * texture).clip(0, 255).astype(np.float32)]
    for _ in range(TEXTURE_SIZE_LOG2):
        levels.append(cv2.resize(levels[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
    channels = np.concatenate([level.reshape(-1, 3) for level in levels]).round().astype(np.int32)
    return channels @ (1 << np.array(CHANNEL_SHIFTS, np.int32))


@cache
def get_texture_bank() -> np.ndarray:
    """Return the packed texels of every texture, one row each. Only rows named by `load_texture` are filled."""
    return np.zeros((len(TEXTURE_FAMILIES) * VARIANT_COUNT, MIP_OFFSETS[-1]), np.int32)


@cache
def load_texture(family: str, variant: int) -> int:
    """Generate one texture of a family, with `variant` in [0, `VARIANT_COUNT`), and return its row in the bank."""
    index = list(TEXTURE_FAMILIES).index(family) * VARIANT_COUNT + variant
    texture = TEXTURE_FAMILIES[family](generator(0, variant, f"scenes/texture/{family}"))
    get_texture_bank()[index] = pack_mipmaps(texture - texture.mean((0, 1)))
    return index
