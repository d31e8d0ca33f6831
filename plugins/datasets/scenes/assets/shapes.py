"""Curved, displaced, perforated and thin meshes. Each is a cached function of a variant index."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter, map_coordinates
from skimage.measure import marching_cubes

from core.randomness import generator
from plugins.datasets.rooms.cameras import sample_log_uniform
from plugins.datasets.scenes.assets.meshes import (
    Mesh,
    create_grid_mesh,
    create_mesh,
    create_revolved_mesh,
    create_tube_mesh,
    fit_to_unit_cube,
)
from plugins.datasets.scenes.sampling import sample_fractal_noise, sample_rotations

type MeshSampler = Callable[..., Mesh]


def cache_variants(variant_count: int) -> Callable[[MeshSampler], MeshSampler]:
    """Make a mesh generator return one of `variant_count` cached results, fitted to the unit cube.

    The generator's first argument is a `np.random.Generator`. Further arguments are part of the cache key.
    """

    def decorate(generate: MeshSampler) -> MeshSampler:
        @cache
        def get_variant(variant: int, *arguments: Any) -> Mesh:
            return fit_to_unit_cube(generate(generator(0, variant, f"scenes/mesh/{generate.__name__}"), *arguments))

        def sample_variant(random: np.random.Generator, *arguments: Any) -> Mesh:
            return get_variant(int(random.integers(variant_count)), *arguments)

        return sample_variant

    return decorate


@cache_variants(64)
def sample_sculpture(random: np.random.Generator, resolution: int) -> Mesh:
    """A smooth union of superellipsoids with cut-outs and displacement, meshed on a `resolution` ** 3 grid."""
    axis = np.linspace(-1.25, 1.25, resolution, dtype=np.float32)
    points = np.stack(np.meshgrid(np.abs(axis) if random.random() < 0.5 else axis, axis, axis, indexing="ij"))

    def compute_distance(center: np.ndarray, radii: np.ndarray) -> np.ndarray:
        transform = (sample_rotations(random, 1, 1.0)[0] / radii[:, None]).astype(np.float32)
        local = np.tensordot(transform, points - center.astype(np.float32)[:, None, None, None], 1) ** 2
        norm = np.sqrt(local.sum(0)) if random.random() < 0.7 else np.sqrt(np.sqrt((local * local).sum(0)))
        return (norm - 1) * float(radii.min())

    sharpness, centers = sample_log_uniform(random, 12, 50), [np.zeros(3)]
    density = np.exp(-sharpness * compute_distance(centers[0], random.uniform(0.3, 0.7, 3)))
    for _ in range(random.integers(2, 12)):
        centers.append((centers[random.integers(len(centers))] + random.normal(0, 0.33, 3)).clip(-0.65, 0.65))
        density += np.exp(-sharpness * compute_distance(centers[-1], random.uniform(0.11, (0.25, 0.4, 0.55))))
    field = -np.log(density + 1e-30) / sharpness
    for _ in range(random.integers(4)):
        cut_out = compute_distance(random.normal(0, 0.35, 3), random.uniform((0.1, 0.1, 0.3), (0.25, 0.3, 1.5)))
        field = np.maximum(field, -cut_out)
    noise = gaussian_filter(
        random.standard_normal(field.shape, np.float32), resolution * random.uniform(0.02, 0.06)
    )
    field += noise * (0.05 * random.random() ** 1.5 / noise.std())
    field = np.pad(field, 1, constant_values=1)
    positions, triangles = marching_cubes(field, 0)[:2]
    # The solid fraction of a vertex's neighborhood exceeds 1 / 2 in a concavity, which approximates occlusion.
    occupancy = map_coordinates(gaussian_filter((field < 0) * 1.0, resolution / 14), positions.T, order=1)
    return create_mesh(positions, triangles, (1.7 - 1.7 * occupancy).clip(0.35, 1.05))._replace(is_closed=True)


@cache_variants(32)
def sample_vessel(random: np.random.Generator) -> Mesh:
    """An open surface of revolution: a vase, bottle, bowl or, with perforations, a basket."""
    knots = np.linspace(-1, 1, random.integers(3, 8))
    heights = np.linspace(-1, 1, 17)
    radii = CubicSpline(knots, random.uniform(0.25, 1, len(knots)))(heights).clip(0.1)
    mesh = create_revolved_mesh(np.vstack([(0, -1), np.stack([radii, heights], 1)]), 24)
    if random.random() < 0.2:
        row, column = np.divmod(mesh.triangles[:, 0], 24)
        return Mesh(mesh.vertices, mesh.triangles[(row % 4 == 0) | (column % 2 == 0)])
    return mesh


@cache_variants(32)
def sample_wire(random: np.random.Generator) -> Mesh:
    """A thin tube along a random spline: a cable, a hose or a bent frame."""
    knots = random.uniform(-1, 1, (random.integers(4, 11), 3))
    curve = CubicSpline(np.linspace(0, 1, len(knots)), knots)(np.linspace(0, 1, 9 * len(knots)))
    return create_tube_mesh(curve, sample_log_uniform(random, 0.012, 0.08), 5)


@cache_variants(32)
def sample_height_field(random: np.random.Generator) -> Mesh:
    """A displaced square that descends to z = -1 at its border: terrain, a rock face or crumpled cloth."""
    size = 36
    heights = sample_fractal_noise(random, size, random.uniform(1.9, 2.8), sample_log_uniform(random, 1, 3), 2)
    if random.random() < 0.5:
        heights = 1.5 * np.sqrt(heights**2 + 0.05)
    concavity = gaussian_filter(heights, 1.5) - heights
    x, y = np.meshgrid(*[np.linspace(-1, 1, size)] * 2)
    heights = (heights - heights.min() + 0.5) * (1 - x**8) * (1 - y**8)
    return create_grid_mesh(np.dstack([x, y, heights]), (1 - 0.6 * concavity).clip(0.5, 1.1))


@cache_variants(24)
def sample_lattice(random: np.random.Generator) -> Mesh:
    """Struts between the neighboring nodes of a grid: a rack, a cage or scaffolding."""
    shape = random.integers(2, 5, 3)
    nodes = np.indices(shape.tolist()).reshape(3, -1).T
    lengths = np.linalg.norm(nodes[:, None] - nodes, axis=-1)
    probabilities = np.select([lengths == 1, np.isclose(lengths, math.sqrt(2))], [0.85, 0.15 * random.random()])
    edges = np.argwhere(np.triu(random.random(lengths.shape) < probabilities))
    return create_tube_mesh((nodes / (shape - 1))[edges], sample_log_uniform(random, 0.008, 0.035), 4)
