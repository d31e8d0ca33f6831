"""The video segment layout: its table, poses, overlap labels, maps and cached latents."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from core import DataConfig, Registry, UserError
from core.runs.factories import build_dataset
from plugins.datasets.video_segments.example import write_example_dataset
from plugins.datasets.video_segments.table import Segment, read_segments
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds, run_cli
from tests.helpers.files import edit_json
from tests.helpers.paths import SAMPLES, needs_samples

HEADER = "video,prompt,video_name,start_frame,end_frame\n"
PATHS = "frames/007/1000.png|007/1001.png|007/1200.png"


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    return write_example_dataset(tmp_path_factory.mktemp("segments"))


@pytest.fixture
def root(example_directory, tmp_path):
    return shutil.copytree(example_directory, tmp_path / "data")


def open_dataset(path, size=(36, 64), context=2, targets=2, **options):
    data = DataConfig(path=str(path), image_size=size, context_views=context, target_views=targets, options=options)
    return build_dataset(data, Registry())


def identify_frames(views, scene):
    stored = [np.asarray(Image.open(path)) for path in sorted(scene.glob("*.png"))]
    images = (255 * views.images[0]).round().movedim(1, -1).numpy()
    return [next(n for n, frame in enumerate(stored) if np.array_equal(frame, image)) for image in images]


@pytest.mark.parametrize(
    "content",
    [
        f'{HEADER}{PATHS},"a room,\nseen ""twice""",007,1000,1200\n'.encode(),
        f"\ufeff{HEADER}{PATHS},café,7,1000.0,1200.00\n,,,,\n\n".replace("\n", "\r\n").encode(),
        f"sep=;\n{HEADER.replace(',', ';')}{PATHS};café, at night;7;1.000;1.200\n".encode("cp1252"),
        f'My clips\n\nEnd Frame\t"Start Frame"\tVideo_Name\tvideo\n1,200\t1 000\t007\t{PATHS}'.encode(),
        (HEADER + PATHS.replace("/", "\\") + ", x, 007, 1000, 1200\r").encode(),
        f"{HEADER}{PATHS},x,007,1.00E+03,1.2e3\n".encode(),
        b"video_name,start_frame,end_frame,level\n007,1000,1200,L1\n",
    ],
)
def test_spreadsheet_variants_of_the_table_parse_identically(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    assert read_segments(tmp_path / "table.csv") == [Segment(0, "007", 1000, 1200)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER, "no segments"),
        ("video,prompt\na,b\n", "header that names"),
        (f"{HEADER}{PATHS},x,007,1000,1100\n", "line 2: end_frame is 1100, but the video column has frame 1200"),
        (f"{HEADER},x,007,1.000,1200\n", "may be 1 or 1000"),
        (f"{HEADER}\n,x,007,-4,8\n", "line 3: start_frame must be a frame number"),
        (f"{HEADER},x,007,0.5,8\n", "must be a frame number"),
        (f"{HEADER},x,007,0,1.23E+03\n", "must be a frame number"),
        (f"{HEADER},x,007,9,8\n", "before start_frame"),
        (f"{HEADER},x,007,9\n", "end_frame is empty"),
        (f'{HEADER},"x,007,0,8\n,y,007,4,12\n', "unexpected end of data"),
        (f"{HEADER}clip.mp4,x,007,0,8\n", "video must list paths"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "table.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_segments(tmp_path / "table.csv")


def test_splits_are_by_scene_and_context_follows_overlap_labels(root):
    for frame in (8, 12):
        edit_json(root / f"overlap_labels/room_0/{frame}.json", lambda d: d.update(overlapping_frames=["2", "11"]))
    dataset = open_dataset(root / "metadata_full.csv")
    assert [dataset.scene_name(split, 1) for split in ("train", "validation", "test")] == [
        f"room_{n}" for n in range(3)
    ]
    window, scene = dataset.window("train", 1), root / "frames/room_0"
    assert (identify_frames(window.context, scene), identify_frames(window.target.views, scene)) == (
        [2, 7],
        [8, 12],
    )
    shutil.rmtree(root / "overlap_labels")
    assert identify_frames(dataset.window("train", 1).context, scene) == [1, 7]
    assert open_dataset(root, targets=9).sizes()["train"] == 1


def test_frames_depth_masks_and_cameras_are_cropped_alike(root):
    dynamic_mask = np.zeros((36, 64), np.uint8)
    dynamic_mask[:, 30:40] = 255
    (root / "dynamic_masks/room_0").mkdir(parents=True)
    Image.fromarray(dynamic_mask).save(root / "dynamic_masks/room_0/0008.png")
    (root / "depth/room_0/0004.npy").unlink()
    uncropped, square = (open_dataset(root, size).window("train", 0) for size in ((36, 64), (36, 36)))
    assert torch.equal(square.target.views.images, uncropped.target.views.images[..., 14:50])
    assert torch.equal(
        square.target.depth[0, 1], torch.from_numpy(np.load(root / "depth/room_0/0008.npy"))[:, 14:50]
    )
    assert not square.target.depth[0, 0].any()
    assert square.dynamic[0].all(1).nonzero().tolist() == [[1, column] for column in range(16, 26)]
    focal = pytest.approx(64.648, abs=1e-3)
    assert square.context.cameras.intrinsics[0, 0, :2].tolist() == [[focal, 0, 18], [0, focal, 18]]


@needs_samples
def test_cameras_come_from_a_real_trajectory_by_frame_number(root):
    shutil.copy(SAMPLES / "video_memory/jsons/memcam_sample_scene.json", root / "jsons/room_0.json")
    (root / "metadata_full.csv").write_text(f"{HEADER},x,room_0,0,80\n")
    cameras, targets = open_dataset(root, targets=4).sequence("train", 0)
    assert targets == [20, 40, 60, 80]
    relative = cameras.camera_to_world[0, 0].inverse() @ cameras.camera_to_world[0, 80]
    # The published check value is 420.761 cm forward and 291.344 cm to the right.
    assert relative[:3, 3].tolist() == pytest.approx([2.91344, 0, 4.20761], abs=1e-5)
    assert relative[[2, 0], 2].tolist() == pytest.approx([0.548935, 0.835865], abs=1e-6)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "jsons/room_2.json").unlink(), "lists the scene 'room_2'"),
        (lambda root: (root / "frames/room_0/0012.png").unlink(), "0012.png"),
        (lambda root: Image.new("RGB", (30, 30)).save(root / "frames/room_0/0012.png"), "a different aspect ratio"),
        (
            lambda root: edit_json(root / "jsons/room_0.json", lambda d: d["CineCameraActor"].pop("12")),
            "has 12 poses",
        ),
    ],
)
def test_error_names_the_missing_or_inconsistent_file(root, corrupt, message):
    corrupt(root)
    with pytest.raises(UserError, match=message):
        open_dataset(root).window("train", 1)


def test_data_check_validates_poses_against_images(tmp_path, monkeypatch):
    def negate_yaws(document):
        for pose in document["CineCameraActor"].values():
            pose["rotation"][2] *= -1

    def measure_epipolar_error():
        return float(re.search(r"median epipolar error \D*([\d.]+)", run_cli("data", "check", tmp_path).output)[1])

    monkeypatch.chdir(write_example_dataset(tmp_path, scenes=1, frames=9, size=(180, 320)))
    assert measure_epipolar_error() < 0.5
    edit_json(tmp_path / "jsons/room_0.json", negate_yaws)
    assert measure_epipolar_error() > 2


def write_cache(root, channels=3):
    """Cache frames 0, 1 (context) and 2, 6 (targets) of each segment. Each latent is its frame index."""
    for row, cells in enumerate(csv.DictReader((root / "metadata_full.csv").read_text().splitlines())):
        start = int(cells["start_frame"])
        for kind, offsets in (("ctx", [0, 1]), ("target", [2, 6])):
            latent = (start + torch.tensor(offsets)).bfloat16().view(1, 2, 1, 1).expand(channels, 2, 6, 8)
            (root / f"latents/{kind}_latents").mkdir(parents=True, exist_ok=True)
            stored = {"latent": latent, "video_name": cells["video_name"], "start_frame": start}
            torch.save(stored, root / f"latents/{kind}_latents/{row:08d}.pt")
    settings = {"height": 18, "width": 24, "num_frames": 9, "context_frames": 2, "target_frames_per_latent": 4}
    (root / "latents/metadata_precompute.json").write_text(json.dumps(settings))


def test_cached_latents_are_paired_with_their_cameras(root):
    write_cache(root)
    dataset = open_dataset(root, (18, 24), cached_latents=True)
    window, cameras = dataset.window("train", 1), dataset.sequence("train", 1)[0]
    for latents, views, frames in (
        (window.context_latents, window.context, [4, 5]),
        (window.latents, window.target.views, [6, 10]),
    ):
        assert latents[0, 0, :, 0, 0].tolist() == frames
        assert torch.equal(views.cameras.position, cameras.position[:, frames])
    assert window.select_context([1]).context_latents[0, 0, :, 0, 0].tolist() == [5]
    assert dataset.window_with_context("train", 1, [0, 1]).context_latents is None
    with pytest.raises(UserError, match=r"data.target_views=2 and data.image_size=\[18,24\]"):
        open_dataset(root, cached_latents=True)


def test_reordered_cache_and_pickled_objects_are_refused(root):
    write_cache(root)
    torch.save({"latent": Segment(0, "a", 0, 0)}, root / "latents/target_latents/00000002.pt")
    with pytest.raises(UserError, match="plain values"):
        open_dataset(root, (18, 24), cached_latents=True).window("validation", 0)
    header, *rows = (root / "metadata_full.csv").read_text().splitlines()
    (root / "metadata_full.csv").write_text("\n".join([header, *rows[::-1]]))
    with pytest.raises(UserError, match="must not be sorted"):
        open_dataset(root, (18, 24), cached_latents=True).window("train", 0)


def test_a_run_trains_on_the_cache_and_refuses_another_codecs(root, tmp_path):
    pytest.importorskip("diffusers", reason="the video extra is not installed")
    changes = ("data.image_size=[18,24]", "data.context_views=2", "data.target_views=2", "options.sampling_steps=1")
    command = ["train", "--plugin", "video_memory", "--preset", "smoke", "--data", root, "--steps", 2]
    command += [
        f"--set={change}" for change in (*changes, "data.options.cached_latents=true", "validation_windows=1")
    ]
    write_cache(root)
    assert "model: replay" in assert_cli_succeeds(*command, "--out", tmp_path / "run")
    # Encoded images are within 3 of zero, and these latents reach 10.
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["denoising/velocity_error"] > 20
    write_cache(root, channels=16)
    assert "Name their VAE" in assert_cli_fails(*command, "--out", tmp_path / "other")
