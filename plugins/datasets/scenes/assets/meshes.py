"""The triangle mesh record, mesh constructors, and geometric primitives. Every mesh fits in [-1, 1] ** 3."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from plugins.datasets.scenes.sampling import normalize_vectors


class Mesh(NamedTuple):
    """Two-sided triangles. A row of `vertices` is a position, a shading normal and a factor on the albedo.

    `is_closed` states that the triangles bound a solid and are counterclockwise from outside it.
    """

    vertices: np.ndarray
    triangles: np.ndarray
    is_closed: bool = False


def create_mesh(positions: np.ndarray, triangles: np.ndarray, brightness: np.ndarray | float = 1) -> Mesh:
    """Create a mesh with area-weighted vertex normals. `brightness` is one number, or one for each vertex."""
    positions = positions.reshape(-1, 3)
    first, second, third = positions[triangles.T]
    face_normals = np.cross(second - first, third - first)
    normals = np.stack(
        [np.bincount(triangles.ravel(), axis.repeat(3), len(positions)) for axis in face_normals.T], 1
    )
    factors = np.broadcast_to(np.ravel(brightness), len(positions))
    vertices = np.column_stack([positions, normalize_vectors(normals), factors])
    return Mesh(vertices.astype(np.float32), triangles[(face_normals**2).sum(1) > 1e-24].astype(np.int32))


def create_grid_mesh(positions: np.ndarray, brightness: np.ndarray | float = 1, *, periodic: bool = False) -> Mesh:
    """Triangulate grids of shape (..., row, column, 3). `periodic` joins each last column to the first."""
    indices = np.arange(positions.size // 3).reshape(-1, *positions.shape[-3:-1])
    if periodic:
        indices = np.concatenate([indices, indices[..., :1]], -1)
    quads = np.stack([indices[:, :-1, :-1], indices[:, :-1, 1:], indices[:, 1:, 1:], indices[:, 1:, :-1]], -1)
    triangles = quads[..., [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    return create_mesh(positions, triangles, np.broadcast_to(brightness, positions.shape[:-1]))


def create_revolved_mesh(profiles: np.ndarray, segment_count: int) -> Mesh:
    """Revolve profiles of shape (..., point, 2), as (radius, z), about z. Separate profiles meet at a crease."""
    angles = (np.arange(segment_count) + 0.5) * math.tau / segment_count
    radii, heights = profiles[..., :1], profiles[..., 1:]
    positions = np.stack(np.broadcast_arrays(radii * np.cos(angles), radii * np.sin(angles), heights), -1)
    return create_grid_mesh(positions, periodic=True)


def create_tube_mesh(curves: np.ndarray, radii: np.ndarray | float, side_count: int) -> Mesh:
    """Sweep a polygon along curves of shape (..., point, 3). `radii` broadcasts to (..., point)."""
    tangents = normalize_vectors(np.gradient(curves, axis=-2))
    # The direction of least tangent energy is the safest reference for the cross-section's axes.
    reference = np.linalg.eigh(tangents.swapaxes(-1, -2) @ tangents)[1][..., None, :, 0]
    normals = normalize_vectors(np.cross(tangents, reference))
    angles = np.arange(side_count)[:, None] * math.tau / side_count
    rings = np.cos(angles) * normals[..., None, :] + np.sin(angles) * np.cross(tangents, normals)[..., None, :]
    return create_grid_mesh(curves[..., None, :] + np.asarray(radii)[..., None, None] * rings, periodic=True)


def merge_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """Concatenate the vertices and triangles of `meshes`."""
    offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]]).tolist()
    triangles = [mesh.triangles + offset for mesh, offset in zip(meshes, offsets, strict=True)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(triangles))


def fit_to_unit_cube(mesh: Mesh) -> Mesh:
    """Translate and scale each axis of `mesh` so that its bounding box is [-1, 1] ** 3."""
    positions, normals, brightness = np.split(mesh.vertices, [3, 6], 1)
    low, extent = positions.min(0), np.ptp(positions, axis=0)
    columns = [2 * (positions - low) / extent - 1, normalize_vectors(normals * extent), brightness]
    return mesh._replace(vertices=np.hstack(columns))


def _create_flat_shaded_mesh(mesh: Mesh) -> Mesh:
    positions = mesh.vertices[mesh.triangles, :3]
    return create_mesh(positions, np.arange(mesh.triangles.size).reshape(-1, 3))


@cache
def get_quad() -> Mesh:
    """Return the square [-1, 1] ** 2 in the plane z = 0."""
    return create_grid_mesh(np.array([[(x, y, 0.0) for x in (-1, 1)] for y in (-1, 1)]))


@cache
def get_box(top_scale: tuple[float, float] = (1, 1)) -> Mesh:
    """Return a cube whose top face is scaled along x and y: (1, 0) is a gable roof and (0, 0) a pyramid."""
    square = np.array([[[(x * z, y, z) for x in (-1.0, 1.0)] for y in (-1, 1)] for z in (-1, 1)])
    faces = np.concatenate([np.roll(square, shift, -1) for shift in range(3)])
    faces[..., :2] *= np.where(faces[..., 2:] > 0, top_scale, 1)
    return create_grid_mesh(faces)._replace(is_closed=True)


@cache
def get_cylinder(segment_count: int = 20, top_radius: float = 1) -> Mesh:
    """Return a capped cylinder along z, or a cone if `top_radius` < 1. Up to 8 segments are flat-shaded."""
    outline = np.array([(0, -1), (1, -1), (top_radius, 1), (0, 1.0)])
    mesh = create_revolved_mesh(np.stack([outline[:-1], outline[1:]], 1), segment_count)
    return (_create_flat_shaded_mesh(mesh) if segment_count <= 8 else mesh)._replace(is_closed=True)


@cache
def get_superellipsoid(ring_count: int = 12, exponent: float = 2) -> Mesh:
    """Return the unit ball of the `exponent`-norm: 2 is a sphere, and larger values are rounded boxes."""
    latitudes = np.linspace(-math.pi / 2, math.pi / 2, ring_count + 1)
    profile = np.stack([np.cos(latitudes), np.sin(latitudes)], 1).round(12)
    sphere = create_revolved_mesh(profile, 2 * ring_count)
    directions = sphere.vertices[:, :3]
    positions = np.sign(directions) * np.abs(directions) ** (2 / exponent)
    normals = normalize_vectors(np.sign(directions) * np.abs(positions) ** (exponent - 1))
    return Mesh(np.hstack([positions, normals, sphere.vertices[:, 6:]]), sphere.triangles, is_closed=True)


@cache
def get_torus(tube_fraction: float = 0.25) -> Mesh:
    """Return a torus about z whose tube radius is `tube_fraction` of its outer radius."""
    angles = np.linspace(0, math.tau, 9)
    profile = np.stack([1 - tube_fraction * (1 - np.cos(angles)), np.sin(angles)], 1)
    return create_revolved_mesh(profile, 20)._replace(is_closed=True)
