"""The Gaussian renderer against closed forms and gsplat, and its kernels against their references."""

import math

import attrs
import pytest
import torch

import core
from core import ContractError, GaussianState, render
from tests.helpers.gaussians import CAMERA, make_gaussian_state
from tests.helpers.geometry import make_camera, make_volume

FIELDS = ("density_logits", "color", "position", "log_scale", "quaternion", "harmonics")


def make_axis_state(depths, opacities, colors, std=0.2, backdrop=0):
    """Round Gaussians on the optical axis of a camera at the origin, with the shortest axis along it."""
    count, depths = len(depths), torch.tensor(depths)
    return GaussianState(
        make_volume(voxel=1.0),
        density_logits=torch.tensor([opacities]).logit() / 2,
        color=torch.tensor(colors).T[None],
        position=torch.stack([0 * depths, 0 * depths, depths])[None],
        log_scale=torch.tensor([std, std, std / 10]).log()[None, :, None].expand(1, 3, count),
        quaternion=torch.tensor([1.0, 0, 0, 0])[None, :, None].expand(1, 4, count),
        harmonics=torch.zeros(1, 0, count),
        uncertainty=torch.full((1, count), 0.05),
        backdrop=backdrop,
    )


def test_one_gaussian_has_the_closed_form_profile():
    camera = make_camera((0, 0, 0), size=(15, 21), focal=30)
    rendering = render(make_axis_state([2.0], [0.8], [[1.0, 0.5, 0.25]]), camera, ("rgb", "depth", "normal"))
    y, x = torch.meshgrid(torch.arange(15.0) - 7, torch.arange(21.0) - 10, indexing="ij")
    alpha = 0.8 * (-0.5 * (x**2 / (3**2 + 0.3) + y**2 / (3.3**2 + 0.3))).exp()
    alpha *= alpha > 1 / 255
    torch.testing.assert_close(
        rendering.rgb[0, 0], alpha * torch.tensor([1, 0.5, 0.25])[:, None, None], atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        rendering.depth[0, 0][alpha > 0], torch.full_like(alpha, 2)[alpha > 0], atol=1e-3, rtol=0
    )
    assert rendering.normal[0, 0, :, 7, 10].tolist() == pytest.approx([0, 0, -1])


def test_gaussians_are_composited_in_depth_order_and_the_backdrop_has_no_opacity():
    state = make_axis_state([4.0, 2.0, 8.0], [0.5, 0.25, 0.8], [[0, 1.0, 0], [1.0, 0, 0], [0, 0, 1.0]], backdrop=1)
    rendering = render(state, make_camera((0, 0, 0), size=(1, 1)), ("rgb", "depth", "opacity"))
    weights = [0.25, 0.75 * 0.5, 0.75 * 0.5 * 0.8]
    assert rendering.rgb.flatten().tolist() == pytest.approx(weights, abs=1e-4)
    assert rendering.opacity.item() == pytest.approx(sum(weights[:2]), abs=1e-4)
    expected_depth = sum(weights[:2]) / (weights[0] / 2 + weights[1] / 4)
    assert rendering.depth.item() == pytest.approx(expected_depth, rel=1e-4)


@pytest.mark.parametrize(("seed", "degree", "scale"), [(0, 0, 0.12), (1, 1, 0.03), (2, 2, 0.4), (3, 3, 0.12)])
def test_the_kernels_match_the_references_in_values_and_gradients(seed, degree, scale):
    state = make_gaussian_state(seed, degree=degree, scale=scale)
    leaves = {name: getattr(state, name).clone().requires_grad_() for name in FIELDS}
    cameras = attrs.evolve(CAMERA, intrinsics=CAMERA.intrinsics + torch.tensor([[0, 3, 2], [0, 0, -4], [0, 0, 0]]))

    def compute_values_and_gradients():
        rendering = render(attrs.evolve(state, **leaves), cameras, ("rgb", "depth", "opacity"))
        values = torch.cat(
            [rendering.rgb[0, 0], rendering.opacity[0], rendering.opacity[0] / rendering.depth[0].clamp_min(0.5)]
        )
        grad_output = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed))
        return values, *torch.autograd.grad(values, list(leaves.values()), grad_output)

    actual = compute_values_and_gradients()
    with core.reference_operations():
        expected = compute_values_and_gradients()
    for name, first, second in zip(("values", *FIELDS), actual, expected, strict=True):
        assert (first - second).norm() <= 3e-3 * second.norm(), name


@pytest.mark.parametrize("degree", [1, 3])
def test_gsplat_renders_the_world_splats_alike(degree):
    gsplat = pytest.importorskip("gsplat.cuda._torch_impl")
    state = make_gaussian_state(degree, degree=degree)
    splats, height, width = state.to_splats().validate(), CAMERA.height, CAMERA.width
    means, pose = splats.means[0].float(), CAMERA.camera_to_world[0].float()
    covariances, _ = gsplat._quat_scale_to_covar_preci(splats.quaternions[0], splats.scales[0])
    radii, centers, depths, conics, _ = gsplat._fully_fused_projection(
        means, covariances, pose.inverse(), CAMERA.intrinsics[0].float(), width, height
    )
    colors = (gsplat._spherical_harmonics(degree, means - pose[0, :3, 3], splats.harmonics[0]) + 0.5).clamp_min(0)
    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    expected, transmittance = torch.zeros(3, height, width), torch.ones(height, width)
    for index in depths[0].argsort():
        if radii[0, index].all():
            dx, dy, (a, b, c) = x - centers[0, index, 0], y - centers[0, index, 1], conics[0, index]
            alpha = splats.opacities[0, index] * (-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy).exp()
            alpha = alpha.clamp(max=0.99) * (alpha > 1 / 255)
            expected += colors[index, :, None, None] * alpha * transmittance
            transmittance *= 1 - alpha
    squared_error = (render(state, CAMERA).rgb[0, 0] - expected.clamp(max=1)).square().mean()
    assert -10 * math.log10(squared_error) > 60


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30, -1e30, 0])
@pytest.mark.parametrize("field", FIELDS)
def test_a_degenerate_gaussian_stays_in_bounds(field, value):
    state = make_gaussian_state()
    values = getattr(state, field).clone()
    values[..., :20] = value
    rgb = render(attrs.evolve(state, **{field: values.requires_grad_()}), CAMERA).rgb
    assert torch.autograd.grad(rgb.sum(), values)[0].shape == values.shape


def test_a_ray_through_the_center_integrates_to_the_opacity():
    z = torch.linspace(1.9, 2.1, 201)
    values = make_axis_state([2.0], [0.8], [[1.0, 0.5, 0.25]]).at(torch.stack([0 * z, 0 * z, z], 1)[None])
    assert 1 - math.exp(-values.density.sum() * 1e-3) == pytest.approx(0.8, abs=2e-3)
    assert values.color[0, :, 100].tolist() == [1, 0.5, 0.25]


def test_a_partial_degree_of_harmonics_is_refused():
    with pytest.raises(ContractError, match="harmonics"):
        attrs.evolve(make_gaussian_state(), harmonics=torch.zeros(1, 6, 150))
