"""A colored triangle mesh in world coordinates."""

from typing import Self

import attrs
import numpy as np
from jaxtyping import Bool, Float, Float64, Integer, UInt8


@attrs.frozen(eq=False)
class Surface:
    """A triangle mesh with per-vertex attributes.

    `vertices` are in the world frame and units of the input. `faces` are counter-clockwise when viewed from free
    space. `colors` are sRGB in [0, 1]. `confidence` and `support` are None for a state without evidence.
    """

    vertices: Float64[np.ndarray, "vertex 3"]
    faces: Integer[np.ndarray, "face 3"]
    colors: Float[np.ndarray, "vertex 3"]
    confidence: Float[np.ndarray, " vertex"] | None
    support: UInt8[np.ndarray, " vertex"] | None = None

    def get_evidence_attributes(self) -> dict[str, np.ndarray]:
        """Return those of `confidence` and `support` that are present, by name."""
        attributes = {"confidence": self.confidence, "support": self.support}
        return {name: values for name, values in attributes.items() if values is not None}

    def select_faces(self, face_mask: Bool[np.ndarray, " face"]) -> Self:
        """Keep the faces in `face_mask`, and the vertices that they use."""
        indices, faces = np.unique(self.faces[face_mask], return_inverse=True)
        vertex_arrays = attrs.asdict(self, filter=lambda field, value: field.name != "faces" and value is not None)
        selected = {name: values[indices] for name, values in vertex_arrays.items()}
        return attrs.evolve(self, faces=faces.reshape(-1, 3), **selected)

    def select_vertices(self, vertex_mask: Bool[np.ndarray, " vertex"]) -> Self:
        """Keep the faces whose three vertices are in `vertex_mask`, and the vertices that they use."""
        return self.select_faces(vertex_mask[self.faces].all(1))
