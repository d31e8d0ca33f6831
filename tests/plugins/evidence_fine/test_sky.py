"""The limit on far depths in views without a sky."""

import math

import pytest
import torch

from contracts.samples import Case, sample_views
from plugins.evidence_fine.depth_axis import UNBOUNDED_AXIS
from plugins.evidence_fine.networks import DepthEstimate
from plugins.evidence_fine.sky import compute_enclosure, fall_back_to_sweep, suppress_false_sky
from tests.helpers.stereo import make_view_graph


@pytest.mark.parametrize(("sky_rows", "margin"), [(0, 1.0), (3, 0.0)], ids=["no sky", "sky"])
def test_uncertain_far_pixels_stay_far_only_beside_a_certain_sky(sky_rows, margin):
    graph = make_view_graph(sample_views(Case(batch=1), 2).views.cameras.map(torch.Tensor.float))
    # This is an expected error of 0.2.
    log_depth, log_uncertainty = torch.zeros(2, 10, 10), torch.full((2, 10, 10), 4 * math.atanh(math.log(2) / 4))
    log_depth[:, :5], log_uncertainty[:, :sky_rows] = UNBOUNDED_AXIS.far, -3
    estimate = DepthEstimate(log_depth, log_uncertainty)
    actual = suppress_false_sky(
        estimate, compute_enclosure(estimate, graph, UNBOUNDED_AXIS), UNBOUNDED_AXIS
    ).log_depth
    assert actual[0, 4, 0].item() == pytest.approx(UNBOUNDED_AXIS.far - margin, abs=1e-5)
    assert not actual[:, 5:].any()


def test_only_an_uncertain_enclosed_depth_moves_to_a_nearer_sweep():
    depth, base_depth = torch.full((4, 1, 1), 8.0), torch.tensor([2.0, 2, 2, 16]).view(4, 1, 1)
    uncertainty, enclosure = torch.tensor([[0.25, 0.001, 0.25, 0.25], [1, 1, 0, 1]]).view(2, 4, 1, 1)
    actual = fall_back_to_sweep(depth, base_depth, uncertainty, enclosure)
    assert actual.flatten().tolist() == pytest.approx([4, 8, 8, 8], rel=1e-4)
