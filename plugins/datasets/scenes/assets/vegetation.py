"""Meshes of foliage, branches and grass."""

import math

import numpy as np

from plugins.datasets.rooms.cameras import sample_log_uniform
from plugins.datasets.scenes.assets.meshes import (
    Mesh,
    create_grid_mesh,
    create_mesh,
    create_tube_mesh,
    merge_meshes,
)
from plugins.datasets.scenes.assets.shapes import cache_variants
from plugins.datasets.scenes.sampling import compute_directions, normalize_vectors

UP = np.array([0, 0, 1.0])


@cache_variants(16)
def sample_crown(random: np.random.Generator, leaf_count: int) -> Mesh:
    """Clusters of `leaf_count` triangular leaves in all: a tree crown or a bush."""
    cluster_count = int(random.integers(8, 30))
    clusters = normalize_vectors(random.normal(size=(cluster_count, 3))) * random.uniform(
        0.3, 1, (cluster_count, 1)
    )
    clusters[:, :2] *= 1 - random.uniform(0, 0.45) * (1 + clusters[:, 2:])
    offsets = random.normal(size=(leaf_count, 3)).clip(-1.8, 1.8) * random.uniform(0.13, 0.22)
    centers = clusters[random.integers(cluster_count, size=leaf_count)] + offsets
    leaf_size = random.uniform(2.2, 3.4) / math.sqrt(leaf_count)
    corners = centers[:, None] + leaf_size * normalize_vectors(random.normal(size=(leaf_count, 3, 3)))
    # Inner leaves, and those on the underside of a cluster, receive less ambient light.
    brightness = (0.4 + 0.55 * np.linalg.norm(centers, axis=1) + 0.7 * offsets[:, 2]).clip(0.3, 1.2)
    brightness *= random.uniform(0.85, 1.15, leaf_count)
    return create_mesh(corners, np.arange(3 * leaf_count).reshape(-1, 3), brightness.repeat(3))


def _create_leaves(
    random: np.random.Generator, bases: np.ndarray, axes: np.ndarray, width: float, droop: float, row_count: int
) -> Mesh:
    """Create folded leaves from `bases` along `axes`. `width` and `droop` are fractions of their length."""
    lengths = np.linalg.norm(axes, axis=1)[:, None, None, None]
    sides = normalize_vectors(np.cross(axes, UP + random.normal(0, 0.3, axes.shape)))[:, None, None]
    along, lateral = np.linspace(0, 1, row_count)[:, None, None], np.array([-1, 0, 1])[:, None]
    half_widths = width * np.sin(math.pi * (0.02 + 0.97 * along)) ** 0.7
    deflections = half_widths * (lateral * sides + 0.35 * np.abs(lateral) * UP) - droop * along**2 * UP
    positions = bases[:, None, None] + along * axes[:, None, None] + lengths * deflections
    brightness = random.uniform(0.7, 1.15, (len(axes), 1, 1)) * (0.7 + 0.35 * along[..., 0])
    return create_grid_mesh(positions, brightness)


@cache_variants(48)
def sample_plant(random: np.random.Generator) -> Mesh:
    """Arching stems that carry leaves: a rosette, a fern or a shrub."""
    stem_count = int(random.integers(5, 14))
    directions = compute_directions(random.uniform(0, math.tau, stem_count), random.uniform(0.5, 1.5, stem_count))
    directions *= random.uniform(0.6, 1, (stem_count, 1))
    droop, habit = random.uniform(0.1, 0.5), random.integers(3)
    if habit == 0:
        axes = np.concatenate([directions, directions * (-0.9, -0.9, 0.6), directions[:, [1, 0, 2]] * (1, -1, 0.9)])
        return _create_leaves(random, 0.05 * axes, axes, sample_log_uniform(random, 0.025, 0.2), droop, 6)
    along = np.linspace(0, 1, 11 if habit == 1 else 6)[:, None]
    stems = along * directions[:, None] - droop * along**3 * UP
    bases = np.tile(stems[:, 2:].reshape(-1, 3), (2, 1))
    if habit == 1:
        sides = (
            normalize_vectors(np.cross(directions, UP))[:, None] * (1.15 - along[2:]) * random.uniform(0.2, 0.35)
        )
        axes = (np.stack([sides, -sides]) + 0.06 * directions[:, None]).reshape(-1, 3)
        leaves = _create_leaves(random, bases, axes, random.uniform(0.12, 0.22), 0.2, 3)
    else:
        axes = normalize_vectors(random.normal(0, (1, 1, 0.4), bases.shape) + bases) * random.uniform(0.15, 0.35)
        leaves = _create_leaves(random, bases, axes, random.uniform(0.15, 0.4), droop, 4)
    return merge_meshes([leaves, create_tube_mesh(stems, 0.007, 3)])


@cache_variants(16)
def sample_branches(random: np.random.Generator) -> Mesh:
    """A trunk that forks three times."""
    starts, axes, radius, meshes = np.zeros((1, 3)), UP[None], random.uniform(0.04, 0.08), []
    for side_count in (7, 4, 3, 3):
        curves = starts[:, None] + np.linspace(0, 1, 3)[:, None] * axes[:, None]
        curves[:, 1] += random.normal(0, 0.04, axes.shape)
        meshes.append(create_tube_mesh(curves, radius * np.array([1, 0.85, 0.65]), side_count))
        starts, axes = curves[:, [1, 2, 2, 2]].reshape(-1, 3), axes.repeat(4, 0)
        lengths = np.linalg.norm(axes, axis=1, keepdims=True)
        axes = 0.65 * lengths * normalize_vectors(axes / lengths + random.normal(0, 0.55, axes.shape) + 0.2 * UP)
        radius *= 0.52
    return merge_meshes(meshes)


@cache_variants(8)
def sample_grass(random: np.random.Generator) -> Mesh:
    """A patch of triangular blades."""
    count = 500
    roots = random.normal(0, (0.45, 0.45, 0), (count, 3)).clip(-1, 1)
    half_widths = compute_directions(random.uniform(0, math.tau, count), 0) * random.uniform(0.012, 0.03)
    tips = roots + random.normal((0, 0, 0.7), (0.08, 0.08, 0.2), (count, 3))
    corners = np.stack([roots - half_widths, roots + half_widths, tips], 1)
    brightness = random.uniform(0.8, 1.25, (count, 1)) * (0.6, 0.6, 1.2)
    return create_mesh(corners, np.arange(3 * count).reshape(-1, 3), brightness)
