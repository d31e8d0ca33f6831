import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

import core
from core.io import read_header
from plugins.datasets.scenes import generate_capture, generate_scene
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.files import compute_psnr, edit_json, read_png
from tests.helpers.geometry import make_rotation
from tests.helpers.paths import SAMPLES, needs_samples
from tests.helpers.rooms import make_room_window
from tests.helpers.whole_captures import compute_magenta_fraction


def encode_and_render(run, capture, output_path, *options):
    assert_cli_succeeds("encode", run, capture, "--out", output_path / "state.safetensors", *options)
    assert_cli_succeeds(
        "render", output_path / "state.safetensors", "--cameras", capture / "transforms.json", "--out", output_path
    )
    return np.stack([read_png(path) for path in sorted(output_path.glob("rgb/*"))]), np.load(
        output_path / "depth/0001.npy"
    )


def test_a_state_renders_without_its_run_or_images(smoke_run, capture, tmp_path):
    run, state = shutil.copytree(smoke_run, tmp_path / "run"), tmp_path / "state.safetensors"
    expected = core.encode(run, capture, state).state
    shutil.rmtree(run)
    shutil.rmtree(capture / "images")
    assert_cli_succeeds("render", state, "--cameras", capture / "transforms.json", "--out", tmp_path / "views")

    rendering = core.render(expected, expected.context_cameras)
    np.testing.assert_allclose(
        read_png(tmp_path / "views/rgb/0002.png"), rendering.rgb[0, 2].movedim(0, -1), atol=0.501 / 255
    )
    np.testing.assert_allclose(np.load(tmp_path / "views/depth/0002.npy"), rendering.depth[0, 2], rtol=1e-4)
    arrays = {path.parent.name: np.load(path) for path in tmp_path.glob("views/*/0003.npy")}
    assert {array.dtype.name for array in arrays.values()} == {"float32"}
    assert {name: array.shape[2:] for name, array in arrays.items()} == {
        **dict.fromkeys(("depth", "opacity", "confidence", "support"), ()),
        **dict.fromkeys(("normal", "point"), (3,)),
        "provenance": (4,),
    }


@pytest.mark.parametrize("run", ["smoke_run", "legacy_run", "pretrained"])
@pytest.mark.parametrize(("scale", "shift", "options"), [(0.01, 1e3, ()), (100, 1e7, ()), (1, 5e6, ("--metric",))])
def test_the_world_frame_and_units_do_not_change_the_images(run, scale, shift, options, request, capture, tmp_path):
    def transform_world(document):
        for frame in document["frames"]:
            pose = np.array(frame["transform_matrix"])
            pose[:3] = make_rotation(7).numpy() @ pose[:3]
            pose[:3, 3] = scale * pose[:3, 3] + shift
            frame["transform_matrix"] = pose.tolist()

    run = run if run == "pretrained" else request.getfixturevalue(run)
    rgb, depth = encode_and_render(run, capture, tmp_path / "home", *options)
    edit_json(capture / "transforms.json", transform_world)
    moved_rgb, moved_depth = encode_and_render(run, capture, tmp_path / "moved", *options)
    assert compute_psnr(moved_rgb, rgb) > 40
    assert np.abs(moved_depth / scale - depth).mean() < 1e-3 * depth.mean()


@pytest.mark.parametrize(("views", "size"), [(1, (31, 17)), (2, (8, 200)), (16, (40, 40))])
def test_any_view_count_and_image_size(smoke_run, views, size):
    context = make_room_window(context_views=views, image_size=size).context
    state = core.load_scene_model(smoke_run).encode(context).validate()
    assert state.evidence.provenance.shape[1] == views
    assert core.render(state, context.cameras).validate().rgb.shape == context.images.shape


def test_seventeen_views_are_refused(smoke_run):
    with pytest.raises(core.ContractError, match="1 to 16"):
        core.load_scene_model(smoke_run).encode(make_room_window().context.select([0] * 17))


def test_views_are_chosen_by_number_or_name(smoke_run, capture, tmp_path):
    output_path = ("--out", tmp_path / "state.safetensors")
    assert "3 (images/0003.png), 0 (images/0000.png)\n" in assert_cli_succeeds(
        "encode", smoke_run, capture, *output_path, "--views", "3, 0000.png"
    )
    assert core.load_state(output_path[1]).context_cameras.count == 2
    assert "no frame '4'" in assert_cli_fails("encode", smoke_run, capture, *output_path, "--views", "0,4")
    assert "twice" in assert_cli_fails("encode", smoke_run, capture, *output_path, "--views", "0,0000.png")


def test_images_of_mixed_sizes_give_nearly_the_same_state(smoke_run, capture):
    expected = core.encode(smoke_run, capture).state
    Image.open(capture / "images/0002.png").resize((192, 144), Image.Resampling.LANCZOS).save(
        capture / "images/0002.png"
    )
    state = core.encode(smoke_run, capture).state
    assert compute_psnr(*(core.render(s, expected.context_cameras).rgb for s in (state, expected))) > 30


def test_a_metric_capture_keeps_the_fixed_voxel(smoke_run, capture):
    assert core.encode(smoke_run, capture, metric=True).state.volume.voxel_size == torch.tensor(0.5)


def test_one_view_is_called_a_guess(smoke_run, capture, caplog):
    core.encode(smoke_run, capture)
    assert not caplog.text
    core.encode(smoke_run, capture, views=[0])
    assert "guess" in caplog.text


def test_other_files_are_never_overwritten(smoke_run, capture, tmp_path):
    assert "not written by" in assert_cli_fails(
        "encode", smoke_run, capture, "--out", smoke_run / "model.safetensors"
    )
    assert_cli_succeeds("encode", smoke_run, capture, "--out", tmp_path / "state.safetensors")
    (capture / "images").rename(capture / "rgb")
    assert "not written by" in assert_cli_fails(
        "render", tmp_path / "state.safetensors", "--cameras", capture / "transforms.json", "--out", capture
    )


def test_mistakes(smoke_run, capture, tmp_path):
    cameras, output_path = capture / "transforms.json", ("--out", tmp_path / "out")
    assert "not a state file" in assert_cli_fails(
        "render", smoke_run / "model.safetensors", "--cameras", cameras, *output_path
    )
    core.encode(smoke_run, capture, state := tmp_path / "state.safetensors")
    assert "gone.json" in assert_cli_fails("render", state, "--cameras", tmp_path / "gone.json", *output_path)
    assert "No reader recognises" in assert_cli_fails("encode", smoke_run, capture / "images", *output_path)
    edit_json(cameras, lambda document: document.pop("w"))
    shutil.rmtree(capture / "images")
    assert "Give w and h" in assert_cli_fails("render", state, "--cameras", cameras, *output_path)


@needs_samples
def test_a_real_capture_puts_its_volume_where_the_cameras_look(smoke_run):
    state = core.encode(smoke_run, SAMPLES / "instant_ngp_fox").state
    # instant-ngp's converter moves the point that the cameras look at to the origin.
    origin = state.volume.to_grid(torch.zeros(1, 1, 3))[0, 0]
    assert ((origin > 0) & (origin < torch.tensor(state.volume.shape))).all()
    assert state.volume.voxel_size * 12 < 30


def test_the_pretrained_run_fuses_every_frame_and_names_those_left_out(tmp_path):
    capture = core.write_capture(tmp_path / "capture", generate_capture("room", 0, 18, (48, 64)))
    edit_json(
        capture / "transforms.json",
        lambda document: document["frames"][7]["transform_matrix"][0].__setitem__(3, 1e5),
    )
    output = assert_cli_succeeds("encode", "pretrained", capture, "--out", path := tmp_path / "state.safetensors")
    assert "17 frames" in output
    assert list(read_header(path, "state")["notes"]["left_out"]) == ["images/0007.png"]
    assert core.load_state(path).evidence.provenance_indices.unique().tolist() == list(range(17))


def test_refinement_and_the_working_size_are_options(capture, tmp_path):
    options = ("--refine-steps", 5, "--max-pixels", 36 * 48, "--out", path := tmp_path / "state.safetensors")
    assert "Gaussians, from images of 48x36" in assert_cli_succeeds("encode", "pretrained", capture, *options)
    assert isinstance(core.load_state(path), core.GaussianState)
    assert "must be in [1,024" in assert_cli_fails(
        "encode", "pretrained", capture, "--out", path, "--max-pixels", 0
    )


def test_a_fixed_grid_cannot_be_refined(smoke_run, capture, tmp_path):
    assert "pretrained" in assert_cli_fails("encode", smoke_run, capture, "--refine", "--out", tmp_path / "state")
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("options", [(), ("--views", "0,1,2,3"), ("--refine-steps", "20")])
def test_a_masked_object_is_in_no_state(capture, tmp_path, options):
    rgba = np.array(Image.open(capture / "images/0001.png").convert("RGBA"))
    rgba[12:36, 20:44] = (255, 0, 255, 0)
    Image.fromarray(rgba).save(capture / "images/0001.png")
    assert_cli_succeeds("encode", "pretrained", capture, "--out", path := tmp_path / "state.safetensors", *options)
    assert compute_magenta_fraction(core.load_state(path).color[..., None]) == 0


def test_a_run_without_depth_labels_renders_no_uncertainty(capture, tmp_path):
    options = ("--plugin", "evidence_fine", "--preset", "smoke", "--steps", 2, "--set", "data.context_views=2")
    data = core.write_capture(
        tmp_path / "data", core.LabelledViews(generate_capture("room", 0, 18, (24, 32)).views)
    )
    assert_cli_succeeds("train", *options, "--data", data, "--out", tmp_path / "run")
    state = core.encode(tmp_path / "run", capture).state
    with pytest.raises(core.UserError, match="depth"):
        core.render(state, state.context_cameras, ["uncertainty"])


def test_a_pan_with_rounding_noise_gets_the_default_depth_and_no_confidence(tmp_path):
    scene, cameras = generate_scene("room", 0, 24, (72, 96))
    poses = cameras.camera_to_world[:, :1].repeat(1, 4, 1, 1)
    poses[0, :, :3, :3] @= torch.from_numpy(
        Rotation.from_euler("y", [[0], [5], [10], [15]], degrees=True).as_matrix()
    )
    poses[0, :, :3, 3] += 1e-6 * torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    cameras = core.Cameras(poses, cameras.intrinsics[:, :4], 72, 96)
    views = core.Views(scene.render_radiance(cameras).views.images.clamp(0, 1), cameras)
    state = core.encode("pretrained", core.write_capture(tmp_path / "capture", core.LabelledViews(views))).state
    rendering = core.render(state, cameras, ("depth", "confidence"))
    assert 1 < rendering.depth.median() < 10
    assert rendering.confidence.mean() < 0.1
