from types import SimpleNamespace

import numpy as np
import pytest

from core.data_validation.epipolar import compute_pair_geometry
from core.data_validation.pairs import ViewPair
from tests.helpers.captures import make_transform


@pytest.mark.parametrize("seed", range(5))
def test_exact_matches_triangulate_exactly_and_a_reversed_baseline_fails(seed):
    random = np.random.default_rng(seed)
    poses = np.stack([make_transform(random.normal(0, 10, 3), random.normal(0, 0.5, 3)) for _ in range(2)])
    points = random.uniform((-1, -1, 3), (1, 1, 6), (40, 3))
    offsets = [(points - pose[:3, 3]) @ pose[:3, :3] for pose in poses]
    views = [SimpleNamespace(rays=offset / np.linalg.norm(offset, axis=1, keepdims=True)) for offset in offsets]
    pair = ViewPair(0, 1, np.arange(40), np.arange(40), np.ones(40, bool))
    geometry = compute_pair_geometry(views, poses, pair)
    np.testing.assert_allclose(geometry.error, 0, atol=1e-12)
    np.testing.assert_allclose(1 / geometry.inverse_distance, np.linalg.norm(offsets[0], axis=1))
    # Exchanging the centers keeps every epipolar line, but puts the points behind the cameras.
    poses[:, :3, 3] = poses[::-1, :3, 3].copy()
    np.testing.assert_allclose(compute_pair_geometry(views, poses, pair).error, geometry.parallax)
