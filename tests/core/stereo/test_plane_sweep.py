"""The cost volume against its reference and against exact depth."""

from contextlib import nullcontext

import pytest
import torch

import core
from contracts.samples import Case, sample_views
from core import Views
from core.stereo.plane_sweep import (
    compute_cost_volume,
    compute_depth_probability,
    compute_log_spaced_depths,
    compute_sgm_depth_probability,
)


def cast_cameras_to_float32(views):
    return Views(views.images, views.cameras.map(torch.Tensor.float))


@pytest.mark.parametrize("views", [1, 2, 5])
def test_the_sweep_kernel_matches_its_reference(views):
    context = cast_cameras_to_float32(sample_views(Case(seed=views), views).views)
    depths = compute_log_spaced_depths(0.2 + torch.rand(2, views), torch.full((2, views), 9.0), 11)
    with core.reference_operations():
        expected = compute_cost_volume(context, depths)
    torch.testing.assert_close(compute_cost_volume(context, depths), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", [nullcontext, core.reference_operations])
def test_the_sweep_finds_a_wall_at_its_depth(backend):
    labels = sample_views(Case(batch=1, height=36, width=48), 4)
    views, depths = (
        cast_cameras_to_float32(labels.views),
        compute_log_spaced_depths(torch.ones(1, 4), torch.full((1, 4), 8.0), 48),
    )
    with backend():
        cost = compute_cost_volume(views, depths)
        for probability in (compute_depth_probability(cost), compute_sgm_depth_probability(cost, views.images)):
            assert (depths[0, 0][probability.argmax(-1)] / labels.depth - 1).abs().median() < 0.04
