"""The photometric and the learned matching costs."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import core
from contracts.samples import Case, sample_views
from core import Views
from plugins.evidence_fine.feature_matching import EPSILON, compute_feature_cost
from tests.helpers.geometry import make_camera
from tests.helpers.stereo import concatenate_cameras, make_pyramid_level

WALL_DEPTHS = torch.tensor([2.0, 2.5, 3.0, 3.6, 4.5]).expand(2, 5)[..., None, None]
KERNEL_CASES = pytest.mark.parametrize(
    ("view_count", "width", "is_planar"), [(1, 16, True), (2, 17, False), (3, 32, True), (6, 37, False)]
)


def make_kernel_inputs(view_count, width, is_planar):
    views = sample_views(Case(height=11, width=width, seed=width), view_count).views
    size = (1, 1) if is_planar else (11, width)
    return make_pyramid_level(views), 1 + 4 * torch.rand(2 * view_count, 5, *size, generator=torch.manual_seed(0))


def make_wall_views():
    """A wall at depth 3, and a second camera that is rolled by 90 degrees and closer."""
    lens = {"size": (48, 64), "focal": 60}
    cameras = concatenate_cameras(
        make_camera((0.0, 0, 0), **lens), make_camera((0.6, 0, 0.7), (0, 0, np.pi / 2), **lens)
    )
    points = core.unproject(cameras, torch.tensor([3.0, 2.3])[None, :, None, None].expand(1, 2, 48, 64)).float()
    return Views(0.5 + 0.3 * (7 * points + 3 * (4 * points.roll(1, 2)).sin()).sin(), cameras), points


@KERNEL_CASES
def test_photometric_kernels_match_the_reference(view_count, width, is_planar):
    level, depths = make_kernel_inputs(view_count, width, is_planar)
    (cost, mask), expected = level.match(depths), core.reference_operations()(level.match)(depths)
    # The square root amplifies rounding errors where a uniform window matches exactly.
    torch.testing.assert_close((cost, mask), expected, atol=0.02, rtol=0)
    assert (cost - expected[0]).abs().mean() < 2e-4
    assert mask.any() == (view_count > 1)


@KERNEL_CASES
def test_feature_kernel_matches_the_reference(view_count, width, is_planar):
    level, depths = make_kernel_inputs(view_count, width, is_planar)
    features = functional.normalize(torch.randn(len(depths), 11, width, 16), dim=-1)
    actual = compute_feature_cost(level, features, depths)
    expected = core.reference_operations()(compute_feature_cost)(level, features, depths)
    mask = level.match(depths)[1].bool()
    torch.testing.assert_close(actual[mask], expected[mask], atol=1e-3, rtol=0)
    assert actual.isfinite().all()


def test_photometric_cost_finds_a_wall_despite_roll_scale_and_exposure():
    views, _ = make_wall_views()
    views.images[:, 1] *= 0.8
    cost, mask = make_pyramid_level(views).match(WALL_DEPTHS)
    always_visible = mask[0, 0].bool().all(0)
    assert always_visible.sum() > 500
    assert (cost[0, 0].argmin(0)[always_visible] == 2).float().mean() > 0.9


def test_feature_cost_is_minimal_at_the_true_depth():
    views, points = make_wall_views()
    phases = points[0].movedim(1, -1) @ (3 * torch.randn(3, 8, generator=torch.manual_seed(0)))
    features, level = torch.cat([phases.sin(), phases.cos()], -1) / 8**0.5, make_pyramid_level(views)
    cost = compute_feature_cost(level, features, WALL_DEPTHS)[0, 0]
    always_visible = level.match(WALL_DEPTHS)[1][0, 0].bool().all(0)
    assert cost[2][always_visible].median() == pytest.approx((EPSILON / 2) ** 0.5, abs=2e-3)
    assert (cost.argmin(0)[always_visible] == 2).float().mean() > 0.95


@pytest.mark.parametrize("invalid_view", [0, 1], ids=["reference", "source"])
def test_invalid_pixels_are_not_matched(invalid_view):
    views, _ = make_wall_views()
    invalid_fraction = torch.zeros(2, 1, 48, 64)
    invalid_fraction[invalid_view, :, :, :32] = 1
    _, all_mask = make_pyramid_level(views).match(WALL_DEPTHS)
    _, mask = make_pyramid_level(views, invalid_fraction=invalid_fraction).match(WALL_DEPTHS)
    assert not mask[invalid_view, ..., :32].any()
    assert 0.2 < mask[1 - invalid_view].sum() / all_mask[1 - invalid_view].sum() < 0.8
