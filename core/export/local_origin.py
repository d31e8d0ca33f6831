"""Chooses the origin for formats that store coordinates in float32."""

import numpy as np
from jaxtyping import Float64

# At this distance from the origin, in scene radii, float32 rounding is 2e-5 radii: about a hundredth of a pixel.
MAX_ORIGIN_DISTANCE = 256


def select_local_origin(points: Float64[np.ndarray, "point 3"]) -> Float64[np.ndarray, "3"]:
    """Return zero if float32 resolves the world `points`, or else a round position near their center."""
    center = np.median(points, axis=0)
    radius = np.median(np.linalg.norm(points - center, axis=1))
    if radius == 0 or np.linalg.norm(center) <= MAX_ORIGIN_DISTANCE * radius:
        return np.zeros(3)
    return np.asarray(center.round(-int(np.floor(np.log10(radius)))))
