import attrs
import numpy as np
import pytest
import torch
import trimesh

import core
from core.export import export_splats
from core.records import Splats
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.files import compute_psnr
from tests.helpers.gaussians import CAMERA, make_gaussian_state
from tests.helpers.meshes import CENTER, RADIUS, make_orbit_cameras, make_sphere_state

gsply = pytest.importorskip("gsply")


def make_splat_state(coefficient_count=16, offset=0, scale=1):
    """Return the sphere with random splats on it. Their means are moved by `offset`, and their sizes scaled."""
    random = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return torch.randn(1, 400, *shape, generator=random)

    directions = torch.nn.functional.normalize(sample_normal(3), dim=-1)
    splats = Splats(
        means=torch.tensor(CENTER + offset) + 0.99 * RADIUS * directions.double(),
        scales=scale * 0.002 * (0.3 * sample_normal(3)).exp(),
        quaternions=torch.nn.functional.normalize(sample_normal(4), dim=-1),
        opacities=sample_normal().sigmoid(),
        harmonics=0.2 * sample_normal(coefficient_count, 3),
        confidence=(directions[..., 0] + 1) / 2,
    )

    @attrs.frozen(eq=False)
    class SplatState(core.DenseState):
        def to_splats(self):
            return splats

    return make_sphere_state(make_orbit_cameras([-0.1, 0.1]), SplatState)


def read_properties(path):
    return trimesh.load(path).metadata["_ply_raw"]["vertex"]["data"]


@pytest.mark.parametrize("coefficient_count", [1, 4, 16])
@pytest.mark.parametrize(("suffix", "tolerance"), [(".ply", 1e-6), (".spz", 0.035)])
def test_gsply_reads_the_splats(tmp_path, coefficient_count, suffix, tolerance):
    state, path = make_splat_state(coefficient_count), tmp_path / f"splats{suffix}"
    result, expected = export_splats(state, path), state.to_splats()
    actual = (gsply.plyread if suffix == ".ply" else gsply.read_spz)(path)
    assert result.splat_count == 400
    np.testing.assert_allclose(actual.means + result.origin, expected.means[0], rtol=0, atol=2e-7)
    np.testing.assert_allclose(np.exp(actual.scales), expected.scales[0], rtol=tolerance)
    np.testing.assert_allclose(1 / (1 + np.exp(-actual.opacities)), expected.opacities[0], atol=tolerance)
    np.testing.assert_allclose(abs((actual.quats * expected.quaternions[0].numpy()).sum(1)), 1, atol=1e-4)
    np.testing.assert_allclose(actual.sh0, expected.harmonics[0, :, 0], atol=tolerance)
    if coefficient_count > 1:
        np.testing.assert_allclose(actual.shN, expected.harmonics[0, :, 1:], atol=tolerance)


def test_ply_has_standard_properties_then_evidence(tmp_path):
    export_splats(make_splat_state(4), tmp_path / "splats.ply")
    properties = read_properties(tmp_path / "splats.ply")
    assert " ".join(properties.dtype.names) == (
        "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 f_rest_0 f_rest_1 f_rest_2 f_rest_3 f_rest_4 f_rest_5 f_rest_6 "
        "f_rest_7 f_rest_8 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3 confidence support"
    )
    assert {properties.dtype[name].str for name in properties.dtype.names} == {"<f4"}
    front_mask = (properties["z"] < -0.02) & (properties["confidence"] > 0.5)
    assert set(properties["support"][front_mask]) == {2}
    assert set(properties["support"][properties["z"] > 0.02]) == {0}


def test_origin_is_moved_only_when_distant(tmp_path):
    assert not export_splats(make_splat_state(offset=-CENTER + 1), tmp_path / "near.ply").origin.any()
    assert b"comment" not in (tmp_path / "near.ply").read_bytes()[:200]
    np.testing.assert_allclose(
        export_splats(make_splat_state(), tmp_path / "far.ply").origin, CENTER, rtol=0, atol=0
    )
    assert b"\ncomment origin 4000000.0 -2000000.0 7.0\n" in (tmp_path / "far.ply").read_bytes()[:200]


def test_limits_select_exactly_the_splats_that_meet_them(tmp_path):
    export_splats(make_splat_state(), tmp_path / "all.ply")
    export_splats(make_splat_state(), tmp_path / "filtered.ply", min_confidence=0.3, min_support=1)
    unfiltered, filtered = (read_properties(tmp_path / name) for name in ("all.ply", "filtered.ply"))
    mask = (unfiltered["confidence"] >= 0.3) & (unfiltered["support"] >= 1)
    assert 0.2 < mask.mean() < 0.5
    np.testing.assert_array_equal(filtered["rot_0"], unfiltered["rot_0"][mask])


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_spz_refuses_scales_that_it_would_clamp(tmp_path, scale):
    with pytest.raises(core.UserError, match=r"export a \.ply"):
        export_splats(make_splat_state(scale=scale), tmp_path / "splats.spz")
    assert not list(tmp_path.iterdir())


def test_command_reports_count_and_origin(tmp_path, monkeypatch):
    monkeypatch.setattr(core, "load_state", lambda *_, **__: make_splat_state())
    output = assert_cli_succeeds("export", "state", "--out", tmp_path / "splats.ply", "--splats")
    assert "400 splats" in output
    assert "[4000000.0, -2000000.0, 7.0]" in output
    assert ".ply or .spz" in assert_cli_fails("export", "state", "--out", tmp_path / "splats.glb", "--splats")


@pytest.mark.slow
@pytest.mark.parametrize("degree", [0, 1, 2])
def test_gsplat_renders_the_file_as_we_render_the_state(tmp_path, degree):
    """gsplat projects and shades the splats. Its compositing needs CUDA, so that step is the textbook sum."""
    gsplat = pytest.importorskip("gsplat.cuda._torch_impl")
    state, height, width = make_gaussian_state(degree, degree=degree), CAMERA.height, CAMERA.width
    export_splats(state, tmp_path / "splats.ply")
    data = gsply.plyread(tmp_path / "splats.ply")
    harmonics = torch.tensor(np.hstack([data.sh0[:, None], data.shN]) if degree else data.sh0[:, None])
    means, pose = torch.tensor(data.means), CAMERA.camera_to_world[0].float()
    covariances = gsplat._quat_scale_to_covar_preci(torch.tensor(data.quats), torch.tensor(data.scales).exp())[0]
    projection = gsplat._fully_fused_projection(
        means, covariances, pose.inverse(), CAMERA.intrinsics[0].float(), width, height
    )
    radii, centers, depths, conics = (values[0] for values in projection[:4])
    colors = (gsplat._spherical_harmonics(degree, means - pose[0, :3, 3], harmonics) + 0.5).clamp_min(0)

    image, transmittance = torch.zeros(3, height, width), torch.ones(height, width)
    for index in depths.argsort()[(radii > 0).all(1)[depths.argsort()]]:
        x, y = (
            torch.arange(width) + 0.5 - centers[index, 0],
            torch.arange(height)[:, None] + 0.5 - centers[index, 1],
        )
        xx, xy, yy = conics[index]
        alpha = torch.tensor(data.opacities[index]).sigmoid() * (-0.5 * (xx * x**2 + yy * y**2) - xy * x * y).exp()
        image += colors[index, :, None, None] * alpha * transmittance
        transmittance *= 1 - alpha
    assert image.std() > 0.1
    assert compute_psnr(image.clamp(max=1), core.render(state, CAMERA).rgb[0, 0]) > 45
