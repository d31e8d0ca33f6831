"""Collects the instances and materials of a scene. The world is in meters, with z up."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from plugins.datasets.scenes.assets.materials import MaterialRequest, MaterialStyle
from plugins.datasets.scenes.assets.meshes import Mesh, get_box, get_cylinder
from plugins.datasets.scenes.rendering.geometry import INSTANCE, Geometry
from plugins.datasets.scenes.sampling import compute_axis_rotations, normalize_vectors, sample_color

IDENTITY = np.eye(3)


class SceneBuilder:
    """Adds meshes in a local frame, which `use_frame` moves. `random` is the scene's only source of randomness."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.material_requests: list[MaterialRequest] = []
        self._meshes: dict[int, tuple[int, Mesh]] = {}
        self._instances, self._instance_count = np.zeros(1024, INSTANCE), 0
        self._origin, self._rotation, self._scale = np.zeros(3), IDENTITY, 1.0

    @contextmanager
    def use_frame(self, origin: ArrayLike, scale: float = 1, yaw: float | None = None) -> Iterator[None]:
        """Nest a frame at `origin`, scaled by `scale` and rotated about z by `yaw` radians, or a random angle."""
        parent = self._origin, self._rotation, self._scale
        rotation = compute_axis_rotations(2, self.random.uniform(0, 2 * np.pi) if yaw is None else yaw)
        self._origin = self._origin + self._scale * self._rotation @ np.asarray(origin)
        self._rotation, self._scale = self._rotation @ rotation, self._scale * scale
        try:
            yield
        finally:
            self._origin, self._rotation, self._scale = parent

    def add_material(
        self, style: MaterialStyle, color: ArrayLike | None = None, *, scale: float = 1, emission: float = 0
    ) -> int:
        """Request a material of a gamma-encoded `color`, or a random one, and return its index.

        Its texture periods are multiplied by `scale` and by the scale of the current frame.
        """
        color = sample_color(self.random) if color is None else np.asarray(color)
        self.material_requests.append(MaterialRequest(style, color, scale * self._scale, emission))
        return len(self.material_requests) - 1

    def add_instances(
        self,
        mesh: Mesh,
        material: ArrayLike,
        center: ArrayLike,
        half_size: ArrayLike,
        rotation: np.ndarray = IDENTITY,
        *,
        brightness: ArrayLike = 1,
        is_backdrop: bool = False,
    ) -> None:
        """Add one copy of `mesh` for each row of `center`. The other arguments broadcast against those rows."""
        center = np.asarray(center).reshape(-1, 3)
        start, self._instance_count = self._instance_count, self._instance_count + len(center)
        if self._instance_count > len(self._instances):
            self._instances = np.concatenate([self._instances, np.zeros(self._instance_count, INSTANCE)])
        rows = self._instances[start : self._instance_count]
        rows["center"] = self._origin + self._scale * center @ self._rotation.T
        rows["half_size"], rows["rotation"] = np.multiply(half_size, self._scale), self._rotation @ rotation
        rows["mesh"] = self._meshes.setdefault(id(mesh), (len(self._meshes), mesh))[0]
        rows["is_closed"] = mesh.is_closed
        rows["material"], rows["brightness"], rows["is_backdrop"] = material, brightness, is_backdrop

    def add_boxes(
        self, material: ArrayLike, x: ArrayLike, y: ArrayLike, z: ArrayLike, half_size: ArrayLike
    ) -> None:
        """Add an axis-aligned box at each point of the grid `x` by `y` by `z`."""
        centers = np.empty((np.size(x), np.size(y), np.size(z), 3))
        centers[..., 0], centers[..., 1], centers[..., 2] = np.reshape(x, (-1, 1, 1)), np.reshape(y, (-1, 1)), z
        self.add_instances(get_box(), material, centers, half_size)

    def add_rods(self, material: int, starts: ArrayLike, ends: ArrayLike, radius: float) -> None:
        """Add a hexagonal rod from each row of `starts` to the same row of `ends`."""
        axes = np.subtract(ends, starts).reshape(-1, 3)
        half_sizes = np.full_like(axes, radius, float)
        half_sizes[:, 2] = np.linalg.norm(axes, axis=1) / 2
        # A half turn about the bisector of z and the axis maps one to the other.
        bisectors = normalize_vectors(normalize_vectors(axes) + np.array([1e-9, 0, 1]))
        rotations = 2 * bisectors[:, :, None] * bisectors[:, None] - IDENTITY
        self.add_instances(get_cylinder(6), material, np.add(starts, ends) / 2, half_sizes, rotations)

    def build_geometry(self, camera_positions: np.ndarray, camera_margin: float) -> Geometry:
        """Return the geometry, without instances whose bounding box is within `camera_margin` of a camera."""
        instances = self._instances[: self._instance_count]
        offsets = (camera_positions - instances["center"][:, None]) @ instances["rotation"]
        is_near = (np.abs(offsets) < instances["half_size"][:, None] + camera_margin).all(2).any(1)
        # The backdrop is drawn last, where most of its samples fail the depth test.
        is_backdrop = instances["is_backdrop"] != 0
        instances = np.concatenate([instances[~is_near & ~is_backdrop], instances[is_backdrop]])
        vertices, triangles, _ = zip(*(mesh for _, mesh in self._meshes.values()), strict=True)
        mesh_offsets = np.cumsum([(0, 0), *zip(map(len, vertices), map(len, triangles), strict=True)], 0)
        return Geometry(instances, np.concatenate(vertices), np.concatenate(triangles), mesh_offsets)
