"""Two-view geometry of matched rays under given poses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.data_validation.features import ViewFeatures
from core.data_validation.pairs import ViewPair

EPSILON = 1e-12


class PairGeometry(NamedTuple):
    """For each match, how the second view's ray relates to the first's. Angles are in radians."""

    # The angle from the second ray to the nearest direction in which a point on the first ray can appear.
    error: np.ndarray
    # The signed angle, within the epipolar plane, from the first ray to the second.
    parallax: np.ndarray
    # The reciprocal of the triangulated distance from the first camera, and its derivative by `parallax`.
    inverse_distance: np.ndarray
    sensitivity: np.ndarray


def compute_pair_geometry(views: Sequence[ViewFeatures], poses: np.ndarray, pair: ViewPair) -> PairGeometry:
    """Triangulate the matches of `pair` under `poses`, which holds a camera-to-world matrix for each of `views`.

    From the second camera, the first ray appears as an arc from its point at infinity to the epipole. Unlike the
    distance to a whole epipolar line, the distance to that arc rejects points behind a camera.
    """
    first_rays = views[pair.first].rays[pair.first_keypoints] @ poses[pair.first, :3, :3].T
    second_rays = views[pair.second].rays[pair.second_keypoints] @ poses[pair.second, :3, :3].T
    baseline = poses[pair.first, :3, 3] - poses[pair.second, :3, 3]
    cosine = np.einsum("mi,mi->m", first_rays, second_rays)
    if not (length := np.linalg.norm(baseline)) > 0:
        zeros = np.zeros(len(cosine))
        return PairGeometry(np.linalg.norm(first_rays - second_rays, axis=1), zeros, zeros, zeros + np.inf)

    epipole_cosine = first_rays @ (baseline / length)
    tangents = baseline / length - epipole_cosine[:, None] * first_rays
    epipole_sine = np.maximum(np.linalg.norm(tangents, axis=1), EPSILON)
    tangents /= epipole_sine[:, None]
    arc_length = np.arctan2(epipole_sine, epipole_cosine)
    parallax = np.arctan2(np.einsum("mi,mi->m", tangents, second_rays), cosine)
    out_of_plane = np.einsum("mi,mi->m", np.cross(first_rays, tangents), second_rays)
    error = np.hypot(out_of_plane, parallax - parallax.clip(0, arc_length))
    remaining_sine = np.maximum(np.sin(arc_length - parallax), 1e-6)
    inverse_distance = np.sin(parallax) / (length * remaining_sine)
    return PairGeometry(error, parallax, inverse_distance, epipole_sine / (length * remaining_sine**2))


def get_pixel_scale(views: Sequence[ViewFeatures], pair: ViewPair) -> float:
    """Return the pixels per radian of the coarser view of `pair`."""
    return min(views[pair.first].focal_length, views[pair.second].focal_length)


def get_diagonal_scale(views: Sequence[ViewFeatures], pair: ViewPair) -> float:
    """Return the image diagonals per radian of the wider view of `pair`."""
    return min(views[index].focal_length / float(np.hypot(*views[index].size)) for index in pair[:2])
