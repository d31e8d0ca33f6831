"""Meshes oriented points by screened Poisson reconstruction (Kazhdan and Hoppe, 2013)."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import trimesh
from jaxtyping import Bool, Float, Integer
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch.nn import functional

from core.errors import UserError
from core.export.depth_fusion import OrientedPoints
from core.export.ply import name_columns, write_ply
from core.io.pycolmap_process import run_pycolmap_process
from core.progress import progress_bar
from core.records import Surface, Volume

MIN_POINTS = 16
# The octree is as deep as the samples allow, until they occupy this many of its finest cells.
MAX_OCCUPIED_CELLS, MIN_OCTREE_DEPTH, MAX_OCTREE_DEPTH = 400_000, 5, 12
# The solver's cube is this much larger than the bounding box.
CUBE_SCALE = 1.1
# The solver refines a cell that holds 1.5 samples, so samples are merged on a finer grid than the octree's.
SAMPLES_PER_CELL_SIDE = 1.5
POINT_WEIGHT = 2.0
# The solver closes every hole. Surface is trimmed where it is more than this many sample spacings from a sample.
TRIM_SPACINGS = 1.25
MAX_FILLED_HOLE_FACES = 200
# The least size of a component, as a fraction of the faces of the largest.
MIN_COMPONENT_FRACTION = 0.01
NEIGHBOR_COUNT = 4
# One thread gives the same mesh on every run.
SOLVER_SCRIPT = """
import sys, pycolmap
input_path, output_path, depth, point_weight = sys.argv[1:]
options = dict(depth=int(depth), point_weight=float(point_weight), color=False, trim=0, num_threads=1)
pycolmap.poisson_meshing(input_path, output_path, pycolmap.PoissonMeshingOptions(**options))
"""


def reconstruct_surface(points: OrientedPoints, volume: Volume) -> Surface:
    """Mesh `points`, which are in the grid coordinates of `volume`. The result is in world coordinates."""
    if len(points.position) < MIN_POINTS:
        raise UserError("The state has no surface: it renders almost no opaque pixel at its context cameras.")
    with progress_bar("Meshing", 3) as bar:
        octree_depth, cell_size = _select_octree_depth(points)
        points = _merge_points(points, cell_size / SAMPLES_PER_CELL_SIDE)
        bar.advance()
        vertices, faces = _solve_poisson(points, octree_depth)
        bar.advance()
        distances, indices = KDTree(points.position.numpy()).query(vertices, NEIGHBOR_COUNT)
        # With fewer samples than neighbors, the missing ones have an infinite distance and an index past the end.
        indices = indices.clip(max=len(points.position) - 1)
        weights = 1 / (distances + 0.1 * cell_size) ** 2
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        surface = Surface(
            volume.to_world(torch.from_numpy(vertices)[None])[0].numpy(),
            faces,
            (weights[..., None] * points.color.numpy()[indices]).sum(1).clip(0, 1),
            (weights * points.confidence.numpy()[indices]).sum(1).clip(0, 1),
        )
        spacing = points.footprint.numpy()[indices[:, 0]].clip(min=cell_size)
        return trim_surface(surface, distances[:, 0] < TRIM_SPACINGS * spacing)


def trim_surface(surface: Surface, vertex_mask: Bool[np.ndarray, " vertex"]) -> Surface:
    """Remove the faces outside `vertex_mask`, unless they form a small hole, and then the small components."""
    face_mask = vertex_mask[surface.faces].all(1)
    face_mask[~face_mask] = _count_component_faces(surface.faces[~face_mask]) <= MAX_FILLED_HOLE_FACES
    face_counts = _count_component_faces(surface.faces[face_mask])
    face_mask[face_mask] = face_counts >= MIN_COMPONENT_FRACTION * face_counts.max(initial=0)
    return surface.select_faces(face_mask)


def _count_component_faces(faces: Integer[np.ndarray, "face 3"]) -> Integer[np.ndarray, " face"]:
    """Return, for each face, the number of faces in its connected component."""
    starts, ends, vertex_count = faces[:, :2].ravel(), faces[:, 1:].ravel(), faces.max(initial=0) + 1
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(vertex_count, vertex_count))
    labels = connected_components(graph, directed=False)[1][faces[:, 0]]
    return np.asarray(np.bincount(labels)[labels])


def _compute_cell_keys(points: OrientedPoints, cell_size: float) -> Integer[torch.Tensor, " point"]:
    x, y, z = ((points.position - points.position.amin(0)) / cell_size).long().T
    return (x << 40) | (y << 20) | z


def _select_octree_depth(points: OrientedPoints) -> tuple[int, float]:
    """Return the depth whose cells are about as large as a pixel's footprint, within limits, and the cell size."""
    cube_size = CUBE_SCALE * float((points.position.amax(0) - points.position.amin(0)).max())
    depth = round(math.log2(cube_size / float(points.footprint.median())))
    depth = min(max(depth, MIN_OCTREE_DEPTH), MAX_OCTREE_DEPTH)
    while len(_compute_cell_keys(points, cube_size / 2**depth).unique()) > MAX_OCCUPIED_CELLS:
        depth -= 1
    return depth, cube_size / 2**depth


def _merge_points(points: OrientedPoints, cell_size: float) -> OrientedPoints:
    """Replace the points in each cubic cell by their weighted mean."""
    keys, indices = _compute_cell_keys(points, cell_size).unique(return_inverse=True)
    total_weight = torch.zeros(len(keys)).index_add_(0, indices, points.weight)
    fraction = points.weight / total_weight[indices]
    merged = OrientedPoints(
        *(
            values.new_zeros(len(keys), *values.shape[1:]).index_add_(0, indices, (values.t() * fraction).t())
            for values in points
        )
    )
    return merged._replace(normal=functional.normalize(merged.normal), weight=total_weight)


def _solve_poisson(
    points: OrientedPoints, octree_depth: int
) -> tuple[Float[np.ndarray, "vertex 3"], Integer[np.ndarray, "face 3"]]:
    """Return the vertices and faces of the closed surface through `points`."""
    with TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "points.ply"), Path(directory, "mesh.ply")
        columns = name_columns(("x", "y", "z"), points.position) | name_columns(("nx", "ny", "nz"), points.normal)
        write_ply(input_path, columns)
        description = f"Poisson reconstruction of {len(points.position):,} points"
        run_pycolmap_process(
            description, ["-c", SOLVER_SCRIPT, input_path, output_path, octree_depth, POINT_WEIGHT]
        )
        if not output_path.exists():
            raise UserError(f"{description} failed: the solver wrote no mesh.")
        try:
            mesh = trimesh.load_mesh(output_path, process=False)
        except ValueError as error:
            raise UserError(
                f"The temporary mesh {output_path} is incomplete ({error}). Is the disk full?"
            ) from None
    if not len(mesh.faces):
        raise UserError(f"The state has no surface: its {len(points.position):,} points span no area.")
    return np.array(mesh.vertices), np.array(mesh.faces)
