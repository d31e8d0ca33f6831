"""Small inputs that reach every CUDA kernel. As a script, it runs the CUDA thread functions on the CPU."""

import torch

import core
import core.kernels
from contracts.samples import Case, sample_views
from core.inference.refinement.adam import SparseAdam
from core.retrieval.correspondence import build_correspondences
from core.retrieval.reprojection import warp_best_context
from core.states.surfel.splatting import splat
from core.stereo.plane_sweep import compute_cost_volume
from core.stereo.sgm import aggregate_costs_sgm
from plugins.evidence_fine.edge_aware_filter import apply_edge_aware_filter
from plugins.evidence_fine.feature_matching import compute_feature_cost
from plugins.evidence_residual.cost_volume_sampling import sample_frustum_volumes
from tests.helpers.gaussians import CAMERA, make_gaussian_state
from tests.helpers.geometry import make_camera, make_random_state
from tests.helpers.reprojection import make_reprojection_inputs
from tests.helpers.stereo import make_pyramid_level
from tests.helpers.surfels import make_ellipses_and_values


def run_ray_marching(device):
    state = make_random_state(batch=1).to(device)
    leaves = [state.density_logits.requires_grad_(), state.color.requires_grad_()]
    rendering = core.render(state, make_camera((0.8, 0.6, -1), size=(3, 4), focal=5).to(device))
    return (
        rendering.rgb,
        rendering.depth,
        *torch.autograd.grad(rendering.rgb.square().sum() + rendering.depth.sum(), leaves),
    )


def run_splatting(device):
    ellipses, values, pixel_mask = (tensor.to(device) for tensor in make_ellipses_and_values(0, count=12))
    output = splat(ellipses, values, pixel_mask)
    return output, *torch.autograd.grad(output.square().sum(), (ellipses, values))


def run_gaussian_rasterization(device):
    state = make_gaussian_state(count=12, scale=0.4).to(device)
    leaves = [
        tensor.requires_grad_() for tensor in (state.density_logits, state.color, state.position, state.log_scale)
    ]
    rendering = core.render(state, CAMERA.resized(9, 18).to(device), ("rgb", "opacity"))
    return rendering.rgb, *torch.autograd.grad(rendering.rgb.square().sum() + rendering.opacity.sum(), leaves)


def run_plane_sweep(device):
    labels = sample_views(Case(batch=1, height=4, width=5), 3)
    views = labels.views.map(lambda tensor: tensor.float()).to(device)
    cost = compute_cost_volume(views, torch.tensor([1.0, 2, 3], device=device).expand(1, 3, 3))
    projection = core.project(
        views.cameras, core.unproject(views.cameras, labels.depth.to(device))[:, 0].flatten(2).mT.float()
    )
    return (
        cost,
        aggregate_costs_sgm(cost, views.images),
        sample_frustum_volumes(cost[:, :, None], projection, projection.depth - 1.5),
    )


def run_wide_plane_sweep(device):
    """Uses more depth planes than a warp has threads, and no multiple of that number."""
    views = sample_views(Case(batch=2, height=3, width=4), 2).views.map(lambda tensor: tensor.float()).to(device)
    cost = compute_cost_volume(views, torch.linspace(0.5, 6, 37, device=device).expand(2, 2, 37))
    return cost, aggregate_costs_sgm(cost, views.images)


def run_matching(device):
    views = sample_views(Case(batch=1, height=3, width=17), 2).views.map(lambda tensor: tensor.float()).to(device)
    return make_pyramid_level(views).match(torch.tensor([2.0, 3], device=device).expand(2, 2)[..., None, None])


def run_feature_matching(device):
    views = sample_views(Case(batch=1, height=3, width=17), 2).views.to(device)
    features = torch.randn(2, 3, 17, 16, generator=torch.Generator().manual_seed(0))
    features = torch.nn.functional.normalize(features, dim=-1).to(device)
    level, depths = make_pyramid_level(views), torch.tensor([2.0, 3], device=device).expand(2, 2)[..., None, None]
    return compute_feature_cost(level, features, depths) * level.match(depths)[1]


def run_edge_aware_filter(device):
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.rand(1, *shape, generator=generator).to(device).requires_grad_() for shape in ((2, 3, 2), (2, 2, 3))
    ]
    output = apply_edge_aware_filter(*inputs)
    return output, *torch.autograd.grad(output.square().sum(), inputs)


def run_reprojection(device):
    record = make_reprojection_inputs(sample_views(Case(batch=1, height=4, width=5), 4), [0, 1], [2, 3]).to(device)
    geometry, _ = build_correspondences(record, core.ReprojectionConfig(occlusion_tolerance=0.3))
    warped = warp_best_context(record.target, record.context, geometry)
    return *warped, core.frustum_overlap(record.cameras, record.context_cameras)


def run_gaussian_rendering(device):
    state = make_gaussian_state(count=24, scale=0.5).to(device)
    names = ("density_logits", "color", "position", "log_scale", "quaternion", "harmonics")
    leaves = [getattr(state, name).requires_grad_() for name in names]
    rgb = core.render(state, make_camera((0.1, -0.2, -3), size=(7, 10), focal=9).to(device)).rgb
    return rgb, *torch.autograd.grad(rgb.square().mean(), leaves)


def run_sparse_adam(device):
    parameters, gradient = torch.randn(2, 1, 14, 16, generator=torch.Generator().manual_seed(0)).to(device)
    mask, ones = (torch.arange(16, device=device) % 2).float(), torch.ones(16, device=device)
    if not core.kernels.can_fuse(parameters):
        # Adam's first step is the rate times the sign of the gradient.
        return (parameters - gradient.sign() * mask,)
    SparseAdam.for_parameters(parameters).step(parameters, gradient, mask, ones[:14], ones)
    return (parameters,)


CASES = (
    run_gaussian_rendering,
    run_sparse_adam,
    run_ray_marching,
    run_splatting,
    run_gaussian_rasterization,
    run_plane_sweep,
    run_wide_plane_sweep,
    run_matching,
    run_feature_matching,
    run_edge_aware_filter,
    run_reprojection,
)


def assert_matches_reference(case, device):
    torch.testing.assert_close(case(device), core.reference_operations()(case)(device), atol=2e-3, rtol=1e-3)


if __name__ == "__main__":
    from unittest.mock import patch

    from tests.helpers.cuda_emulation import emulate_launch

    # Replacing the code, not the name, also reaches the modules that have imported the function.
    core.kernels.is_on_gpu.__code__ = (lambda tensor: True).__code__
    with patch("core.kernels.dispatch.launch_threads", side_effect=emulate_launch) as launch:
        for case in CASES:
            launch.reset_mock()
            assert_matches_reference(case, "cpu")
            assert launch.called, case.__name__
