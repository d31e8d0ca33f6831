"""The surfel renderer against closed forms, and its kernel against its reference."""

import json
from contextlib import nullcontext

import attrs
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import core
from core import ContractError, UserError, render, unproject
from core.records import MEASUREMENTS
from core.states.surfel.splatting import splat, splat_reference
from tests.helpers.geometry import make_camera, make_random_state
from tests.helpers.paths import ROOT
from tests.helpers.surfels import (
    FACING,
    SOURCE,
    TILTED,
    compute_plane_depth,
    make_ellipses_and_values,
    make_surfel_grid,
    make_surfel_state,
    pattern,
)


@pytest.fixture(params=[nullcontext, core.reference_operations], ids=["fused", "reference"])
def backend(request):
    with request.param():
        yield


def test_a_slanted_plane_has_its_depth_color_and_normal_from_elsewhere(backend):
    cameras = make_camera((0.6, -0.2, 0.5), (0.03, -0.2, 0.4), size=(21, 33), focal=50, skew=2)
    rendering = render(
        make_surfel_state(make_surfel_grid()), cameras, (*MEASUREMENTS[:5], "uncertainty")
    ).validate()
    depth = compute_plane_depth(cameras, TILTED, 3)
    np.testing.assert_allclose(rendering.depth, depth, rtol=2e-3)
    np.testing.assert_allclose(rendering.rgb, pattern(unproject(cameras, depth)), atol=0.01)
    np.testing.assert_allclose(rendering.normal[0, 0].permute(1, 2, 0), TILTED.expand(21, 33, 3), atol=1e-4)
    np.testing.assert_allclose(rendering.opacity, 1, atol=1e-4)
    np.testing.assert_allclose(rendering.uncertainty, 0.07, atol=1e-3)


def test_a_near_surface_hides_a_far_one_and_a_gap_shows_the_backdrop(backend):
    near, far = (
        make_surfel_grid(FACING, 2, lambda p: p[0].abs() < 0.3),
        make_surfel_grid(FACING, 4, lambda p: p[0] < 1),
    )
    rendering = render(
        make_surfel_state(near, far), make_camera((0, 0, 0), size=(1, 9), focal=10), ("rgb", "depth", "opacity")
    )
    assert rendering.depth.flatten()[[0, 4, 8]].tolist() == pytest.approx([4, 2, 10], rel=0.01)
    assert rendering.opacity.flatten()[[0, 4, 8]].tolist() == [1, 1, 0]
    assert rendering.rgb[0, 0, :, 0, 8].tolist() == pytest.approx([0.25] * 3, abs=1e-4)


def test_without_a_backdrop_a_gap_is_inpainted_and_has_no_opacity(backend):
    state = make_surfel_state(make_surfel_grid(FACING, 3, lambda points: points[:2].norm(dim=0) > 0.4))
    fields = ("density_logits", "position", "sight", "normal", "radius", "uncertainty")
    surface = {name: getattr(state, name)[..., :-1] for name in fields}
    state = attrs.evolve(state, **surface, color=torch.full_like(surface["sight"], 0.7), backdrop=0)
    rendering = render(state, SOURCE, ("rgb", "depth", "opacity", "uncertainty"))
    np.testing.assert_allclose(rendering.rgb, 0.7, atol=1e-4)
    np.testing.assert_allclose(rendering.depth, 3, rtol=1e-3)
    assert (rendering.opacity[0, 0, 30, 40], rendering.uncertainty[0, 0, 30, 40]) == pytest.approx((0, 1))


def test_splats_lie_in_the_planes_of_the_surfels():
    splats = make_surfel_state(make_surfel_grid()).to_splats().validate()
    normals = Rotation.from_quat(splats.quaternions[0], scalar_first=True).as_matrix()[:, :, 2]
    np.testing.assert_allclose(abs(normals @ TILTED.numpy()), 1, atol=1e-5)
    np.testing.assert_allclose(splats.means[0].float() @ TILTED, 3 * TILTED[2], rtol=1e-5)


def test_surfaces_that_disagree_raise_the_uncertainty():
    both = make_surfel_state(make_surfel_grid(FACING, 3), make_surfel_grid(FACING, 3.4))
    assert render(both, make_camera((0, 0, 0)), ["uncertainty"]).uncertainty.min() > 0.073


def test_an_uncertain_surfel_is_stretched_along_its_source_ray_and_keeps_its_coverage():
    single, side_position = make_surfel_grid(FACING, 3, lambda p: p[:2].sub(0.02).norm(dim=0) < 0.02), (1.0, 0, 0)

    def render_coverage(uncertainty, position):
        cameras = make_camera(position, size=(40, 400), focal=150)
        opacity = render(make_surfel_state(single, uncertainty=uncertainty), cameras, ["opacity"]).opacity[0, 0]
        return 1 - (1 - opacity).sqrt()

    torch.testing.assert_close(
        render_coverage(0, (0.0, 0, 0)), render_coverage(0.2, (0.0, 0, 0)), atol=1e-3, rtol=0
    )
    sharp, stretched = render_coverage(0, side_position), render_coverage(0.2, side_position)
    assert stretched.sum().item() == pytest.approx(sharp.sum().item(), rel=0.02)
    # A fifth of 50 pixels of parallax, each way.
    assert (sharp.any(0).sum(), stretched.any(0).sum()) == pytest.approx((6, 20), abs=1.5)
    assert stretched.any(1).sum() == sharp.any(1).sum()


def test_looking_away_gives_the_background_with_full_uncertainty(backend):
    rendering = render(
        make_surfel_state(make_surfel_grid()),
        make_camera((0, 0, 0), (0, np.pi, 0)),
        ("depth", "opacity", "uncertainty"),
    )
    np.testing.assert_allclose(rendering.depth, 10, rtol=1e-4)
    np.testing.assert_allclose(rendering.uncertainty, 1, rtol=1e-4)
    assert not rendering.opacity.any()


@pytest.mark.parametrize(("seed", "channels"), [(0, 1), (1, 5), (2, 16), (3, 23)])
def test_the_kernel_matches_the_reference_in_values_and_gradients(seed, channels):
    ellipses, values, pixel_mask = make_ellipses_and_values(seed, channels=channels)
    grad_output, results = torch.randn(11, 14, channels), []
    for function in (splat, splat_reference):
        image = function(ellipses, values, pixel_mask)
        results.append((image, *torch.autograd.grad(image, (ellipses, values), grad_output)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_the_reference_passes_gradcheck():
    ellipses, values, pixel_mask = make_ellipses_and_values(0, count=8, channels=2, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda e, v: splat_reference(e, v, pixel_mask), (ellipses, values), fast_mode=True
    )


def test_a_circle_s_weights_add_up_to_their_integral():
    image = splat(
        torch.tensor([[20.3, 19.1, 1 / 144, 0, 1 / 144]]), torch.ones(1, 1), torch.ones(40, 40, dtype=torch.bool)
    )
    assert image.sum().item() == pytest.approx(np.pi * 144 / 4, rel=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, -1e30, 0])
@pytest.mark.parametrize("column", range(5))
def test_a_degenerate_ellipse_stays_in_bounds(value, column):
    ellipses, values, pixel_mask = make_ellipses_and_values(0)
    corrupted = ellipses.detach().clone()
    corrupted[0, column] = value
    gradients = [torch.autograd.grad(splat(e, values, pixel_mask).sum(), values)[0] for e in (ellipses, corrupted)]
    assert torch.equal(gradients[0][1:], gradients[1][1:])


def test_points_read_the_nearest_surfels():
    points = torch.tensor([[[0.3, -0.4, 3.0], [0.3, -0.4, 2.0]]])
    values = make_surfel_state(make_surfel_grid(FACING)).at(points)
    torch.testing.assert_close(values.color[0, :, 0], pattern(points[0, 0]), atol=0.01, rtol=0)
    assert values.density[0, 0] > 10
    assert values.density[0, 1] == 0


def test_a_state_survives_its_file_and_a_wrong_one_is_refused(tmp_path):
    state = make_surfel_state(make_surfel_grid())
    core.save_state(state, tmp_path / "state.safetensors")
    assert torch.equal(
        render(core.load_state(tmp_path / "state.safetensors"), SOURCE).rgb, render(state, SOURCE).rgb
    )
    for change in (
        {"backdrop": -1},
        {"backdrop": 10**6},
        {"radius": state.radius[:, 1:]},
        {"sight": 2 * state.sight},
    ):
        with pytest.raises(ContractError):
            attrs.evolve(state, **change).validate()


def test_a_dense_state_has_no_uncertainty():
    with pytest.raises(UserError, match="needs a state with uncertainty"):
        render(make_random_state(1), SOURCE, ["uncertainty"])


def test_dense_renderings_match_the_golden_values():
    golden = json.loads((ROOT / "tests/fixtures/dense_golden.json").read_text())
    rendering = render(
        make_random_state(1), make_camera((0.8, 0.6, -1), (0.1, -0.1, 0.3), size=(2, 3), focal=5), golden
    )
    for name, values in golden.items():
        np.testing.assert_allclose(rendering.require(name).flatten(), values, atol=1e-5, err_msg=name)
