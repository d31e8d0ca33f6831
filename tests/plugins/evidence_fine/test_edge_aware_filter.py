"""The edge-aware filter and the plane fitting that uses it."""

import pytest
import torch

import core
from plugins.evidence_fine.edge_aware_filter import apply_edge_aware_filter
from plugins.evidence_fine.plane_fitting import fit_planes


@pytest.mark.parametrize("channels", [1, 9, 20])
def test_kernel_matches_the_reference_in_values_and_gradients(channels):
    random = torch.Generator().manual_seed(channels)
    values = torch.randn(6, 5, 7, channels, generator=random, requires_grad=True)
    edge_costs = torch.rand(6, 2, 5, 7, generator=random, requires_grad=True)
    grad_output = torch.randn(values.shape, generator=random)

    def run_filter():
        output = apply_edge_aware_filter(values, edge_costs)
        return output, *torch.autograd.grad(output, (values, edge_costs), grad_output)

    torch.testing.assert_close(run_filter(), core.reference_operations()(run_filter)(), atol=1e-3, rtol=1e-4)


def test_impulse_response_decays_exponentially_with_path_cost():
    values = torch.zeros(1, 4, 6, 1)
    values[0, 1, 2] = 1
    edge_costs = torch.tensor([0.5, 0.2])[:, None, None].expand(1, 2, 4, 6)
    expected = 2 * (-0.5 * (torch.arange(4)[:, None] - 1).abs() - 0.2 * (torch.arange(6) - 2).abs()).exp()
    torch.testing.assert_close(apply_edge_aware_filter(values, edge_costs)[0, ..., 0], expected)


def test_planes_extend_over_unweighted_pixels_but_not_across_an_edge():
    rows, columns = torch.meshgrid(torch.arange(20.0), torch.arange(30.0), indexing="ij")
    log_depth = -torch.where(columns < 18, 1 + 0.02 * rows - 0.01 * columns, 0.4 + 0.01 * columns).log()
    hole = (rows > 6) & (rows < 13) & (columns > 10) & (columns < 23)
    edge_costs = torch.stack([0 * rows, 30.0 * (columns == 18)])
    fitted = fit_planes(*(maps[None] for maps in (log_depth + 0.5 * hole, 1 - 0.999999 * hole, edge_costs)))
    torch.testing.assert_close(fitted[0], log_depth, atol=0.01, rtol=0)
