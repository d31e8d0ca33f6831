"""Semi-global matching against its reference and against exhaustive search."""

import pytest
import torch

from core.stereo.sgm import HEIGHT_AXIS, STEP_PENALTY, WIDTH_AXIS, scan_fused, scan_reference


@pytest.mark.parametrize("axis", [WIDTH_AXIS, HEIGHT_AXIS])
def test_the_scan_kernel_matches_its_reference(axis):
    cost = torch.rand(2, 3, 5, 7, 19, generator=torch.Generator().manual_seed(0))
    penalty = cost[..., 0].diff(dim=axis).abs().movedim(axis, 3)
    torch.testing.assert_close(scan_fused(cost, penalty, axis), scan_reference(cost, penalty, axis))


def test_a_scan_equals_the_minimum_over_all_paths():
    cost, penalty = torch.rand(4, 5, generator=torch.Generator().manual_seed(1)), 0.4
    paths = torch.cartesian_prod(*[torch.arange(5)] * 4)
    change = paths.diff().abs()
    totals = cost[torch.arange(4), paths].sum(1) + (STEP_PENALTY * (change == 1) + penalty * (change > 1)).sum(1)
    expected = torch.tensor([[totals[paths[:, pixel] == depth].min() for depth in range(5)] for pixel in range(4)])
    actual = scan_fused(cost[None, None, None], torch.full((1, 1, 1, 3), penalty), WIDTH_AXIS)[0, 0, 0]
    torch.testing.assert_close(actual - actual[:, :1], expected - expected[:, :1])
