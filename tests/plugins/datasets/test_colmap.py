"""COLMAP's own library is the oracle. It runs in a subprocess, since its OpenMP runtime conflicts with torch's."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image

import core
from core import UserError
from plugins.datasets.colmap import ColmapReader
from plugins.datasets.colmap_model import CAMERA_MODELS
from tests.helpers.paths import SAMPLES, needs_samples
from tests.helpers.rooms import make_room_views

PINHOLE, IMAGE = "1 PINHOLE 40 30 50 60 22 14", "7 1 0 0 0 0 0 0 1 a.png"
COEFFICIENTS = [-0.2, 0.1, 0.01, -0.02, 0.3, 0.1, -0.1, 0.05]
# For each model: writes a binary model with one image and two keypoints, and prints where one ray projects.
WRITE_BINARY_MODELS = """
root, coefficients, *models = json.loads(sys.argv[1])
pixels = {}
for model in models:
    camera = pycolmap.Camera.create_from_model_id(1, pycolmap.CameraModelId(model), 300, 400, 300)
    extra = camera.extra_params_idxs()
    camera.params = [*camera.params[: len(camera.params) - len(extra)], *coefficients[: len(extra)]]
    directory = pathlib.Path(root, model)
    (directory / "images").mkdir(parents=True)
    (directory / "cameras.txt").write_text(f"1 {model} 400 300 {' '.join(map(str, camera.params))}\\n")
    (directory / "images.txt").write_text("7 0.5 0.5 0.5 0.5 1 2 3 1 a.png\\n1 2 -1 3 4 -1\\n")
    (directory / "points3D.txt").touch()
    pycolmap.Reconstruction(str(directory)).write_binary(str(directory))
    pixels[model] = camera.img_from_cam([0.5, -0.3, 1]).tolist()
print(json.dumps(pixels))
"""
# Prints each image's 3D points, and their keypoints after undistortion.
LIST_OBSERVATIONS = """
model, observations = pycolmap.Reconstruction(json.loads(sys.argv[1])), {}
for image in model.images.values():
    points, camera = image.get_observation_points2D()[:200], image.camera
    matrix = camera.calibration_matrix()
    pixels = camera.cam_from_img([point.xy for point in points]) * matrix.diagonal()[:2] + matrix[:2, 2]
    observations[image.name] = [model.point3D(point.point3D_id).xyz.tolist() for point in points], pixels.tolist()
print(json.dumps(observations))
"""


def run_pycolmap(script, argument):
    if not find_spec("pycolmap"):
        pytest.skip("pycolmap is not installed")
    command = [sys.executable, "-c", f"import json, pathlib, sys, pycolmap\n{script}", json.dumps(argument)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def write_project(
    directory, camera=PINHOLE, images=f"{IMAGE}\n\n", model="sparse/0", image_directory="images", names=("a.png",)
):
    for name in (model, image_directory):
        (directory / name).mkdir(parents=True, exist_ok=True)
    (directory / model / "cameras.txt").write_bytes(f"# cameras\n{camera}\n".encode())
    (directory / model / "images.txt").write_bytes(images.encode())
    for name in names:
        Image.new("RGB", (40, 30), "red").save(directory / image_directory / name)
    return directory


@pytest.fixture(scope="module")
def binary_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("binary")
    return root, run_pycolmap(WRITE_BINARY_MODELS, [str(root), COEFFICIENTS, *CAMERA_MODELS, "FOV"])


@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_each_binary_camera_model_is_undistorted_as_colmap_distorts_it(binary_models, model):
    root, pixels = binary_models
    y, x = np.mgrid[:300, :400] + 0.5
    spot = 255 * np.exp(-((x - pixels[model][0]) ** 2 + (y - pixels[model][1]) ** 2) / 8)
    Image.fromarray(spot.astype(np.uint8)).save(root / model / "images/a.png")
    (frame,) = ColmapReader().read(root / model).frames
    weights = frame.read_rgb((300, 400))[..., 0]
    assert [np.average(axis, weights=weights) for axis in (x, y)] == pytest.approx([350, 60], abs=0.15)
    np.testing.assert_allclose(
        np.linalg.inv(frame.camera_to_world)[:3], [[0, 0, 1, 1], [1, 0, 0, 2], [0, 1, 0, 3]], atol=1e-12
    )


def test_unsupported_binary_camera_model_is_named(binary_models):
    with pytest.raises(UserError, match="FOV is not supported"):
        ColmapReader().read(binary_models[0] / "FOV")


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin"])
def test_binary_file_truncated_anywhere_is_refused(binary_models, tmp_path, name):
    project = shutil.copytree(binary_models[0] / "OPENCV", tmp_path / "project")
    content = (project / name).read_bytes()
    for damaged in (*(content[:size] for size in range(len(content))), b"\xff" * 8 + content[8:]):
        (project / name).write_bytes(damaged)
        with pytest.raises(UserError, match=name):
            ColmapReader().read(project)


@needs_samples
@pytest.mark.parametrize(
    ("name", "model"), [("colmap_lund_door", "colmap_ground_truth"), ("colmap_astrovision", ".")]
)
def test_real_points_project_to_their_undistorted_keypoints(name, model):
    observations = run_pycolmap(LIST_OBSERVATIONS, str(SAMPLES / name / model))
    frames = core.open_capture(SAMPLES / name).frames
    assert [frame.name for frame in frames] == sorted(observations)
    for frame in frames:
        points, expected = observations[frame.name]
        uv, _, _ = core.project(core.frame_cameras([frame], (1, 1)), torch.tensor([points], dtype=torch.float64))
        assert (
            np.median(np.linalg.norm(uv[0, 0].numpy() * (frame.lens.width, frame.lens.height) - expected, axis=1))
            < 0.5
        )


def test_reading_does_not_import_pycolmap(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    assert core.open_capture(write_project(tmp_path)).frames[0].lens.intrinsics[1, 1] == 60


@pytest.mark.parametrize(
    ("model", "image_directory", "given"),
    [
        (".", "images", "."),
        ("sparse/0", "images_4", "."),
        ("sparse/0", "images", "sparse/0"),
        ("mine", "images", "."),
    ],
)
def test_usual_layouts(tmp_path, model, image_directory, given):
    (frame,) = core.open_capture(
        write_project(tmp_path, model=model, image_directory=image_directory) / given
    ).frames
    assert frame.image == tmp_path / image_directory / "a.png"


@pytest.mark.parametrize(("given", "expected"), [(".", "abc"), ("sparse", "abc"), ("sparse/0", "a")])
def test_largest_model_is_used_and_images_without_a_pose_are_named(tmp_path, given, expected):
    for model, stems in (("sparse/0", "a"), ("sparse/1", "abc"), ("sparse/2", "cd")):
        images = "".join(f"{i} 1 0 0 0 0 0 {i} 1 {stem}.png\n\n" for i, stem in enumerate(stems))
        write_project(tmp_path, images=images, model=model, names=[f"{stem}.png" for stem in stems])
    capture = core.open_capture(tmp_path / given)
    assert "".join(frame.name[0] for frame in capture.frames) == expected
    assert [(frame.name[0], frame.cause) for frame in capture.excluded] == [
        (s, "no pose") for s in "abcd"[len(expected) :]
    ]


@pytest.mark.parametrize("name", ["masks/a.png.png", "masks/a.png", "masks_2/a.png"])
def test_masks_are_found_by_image_name(tmp_path, name):
    (tmp_path / name).parent.mkdir()
    Image.fromarray(np.arange(1200).reshape(30, 40) >= 400).save(tmp_path / name)
    assert core.open_capture(write_project(tmp_path)).frames[0].read_masked_image((30, 40)).valid_mask.sum() == 800


@pytest.mark.parametrize("separator", [" ", "\t", ", ", ","])
def test_hand_written_text_model(tmp_path, separator):
    lines = [
        "\ufeff# images",
        "3 1 0 0 0 0 0 -2 1 ".replace(" ", separator) + "my 100%, shot.png",
        *(line.replace(" ", separator) for line in (IMAGE, "1 2 -1 3 4 -1", "1.5 2e1 -1 " * 5 + "3 4 8")),
        "9 1 0 0 0 0 0 0 1 gone.png",
        "4 1 0 0 0 nan 0 0 1 lost.png",
    ]
    camera, names = PINHOLE.replace(" ", separator), ("a.png", "my 100%, shot.png")
    capture = core.open_capture(write_project(tmp_path, camera, "\r\n".join(lines), names=names))
    assert [(frame.name, frame.camera_to_world[2, 3]) for frame in capture.frames] == [(names[0], 0), (names[1], 2)]
    assert [(f.name, f.cause) for f in capture.list_excluded_frames()] == [
        ("lost.png", "lost pose"),
        ("gone.png", "no image file"),
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera": "1 PINHOLE 40 30 1.2 1.6 0.5 0.5"}, "normalized"),
        ({"camera": "1 PINHOLE 40 30 50 -60 22 14"}, "negative"),
        ({"camera": "1 FOV 40 30 50 50 20 15 0.1"}, "image_undistorter"),
        ({"camera": "1 PINHOLE 40 30 50"}, "line 2.*parameters"),
        ({"camera": "1 PINHOLE 40 30 50,5 60,5 22 14"}, "decimal point, got '50,5'"),
        ({"camera": "2 PINHOLE 40 30 50 60 22 14"}, "no camera 1"),
        ({"camera": "1 PINHOLE 4000000 3000000 5e6 6e6 22 14"}, "16,384"),
        ({"images": IMAGE.replace("7 1", "7 2")}, "unit quaternion"),
        ({"images": "7 1 0 0 0 0 0 a.png"}, "neither an image nor keypoints"),
        ({"images": "# nothing"}, "no registered image"),
        ({"image_directory": "photos"}, "no directory called 'images'"),
        ({"names": ()}, "a.png"),
    ],
)
def test_errors_name_the_cause_and_the_model(tmp_path, changes, message):
    with pytest.raises(UserError, match=message) as error:
        core.open_capture(write_project(tmp_path / "a/b/c", **changes))
    assert str(tmp_path) in str(error.value)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "all/project").mkdir(parents=True)
    return ColmapReader.write_example(tmp_path / "all/project", make_room_views())


def test_transforms_json_takes_precedence_and_formats_mix_in_a_directory(project, smoke_run):
    converted = core.write_capture(project.parent / "converted", make_room_views(1))
    shutil.copytree(project, converted / "colmap/sparse/0", ignore=shutil.ignore_patterns("images"))
    assert core.open_capture(converted).path.name == "transforms.json"
    assert list(core.evaluate(smoke_run, project.parent).evaluation.scenes) == ["converted", "project"]


def test_altered_copy_changes_only_the_given_frames(project, tmp_path):
    capture = ColmapReader().read(project)
    copy = ColmapReader().read(ColmapReader().write_altered(capture, capture.frames[1:2], tmp_path))
    original, altered = (core.load_views(each.frames[:3], (24, 32)) for each in (capture, copy))
    assert (original.images == altered.images).flatten(2).all(2).tolist() == [[True, False, True]]
    assert (original.cameras.position == altered.cameras.position).all(2).tolist() == [[True, False, True]]
