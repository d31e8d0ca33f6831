"""RealEstate10K clips, windows and the test protocol."""

import io
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import core
from core import DataConfig, UserError
from core.io.images import to_pil_image
from core.runs.logs import read_log
from plugins.datasets.realestate.clips import read_chunk, read_text_clip
from plugins.datasets.realestate.dataset import RealEstate, RealEstateConfig
from plugins.datasets.realestate.index import read_index
from plugins.datasets.realestate.reader import write_text_clip
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import SAMPLES, needs_samples
from tests.helpers.rooms import make_room_views

COS, SIN = np.cos(np.pi / 6), np.sin(np.pi / 6)
# World-to-camera, of a camera at (1, 2, 3) that is rotated 30 degrees to the right.
CAMERA_ROW = [0.5, 0.9, 0.5, 0.5, 0, 0, COS, 0, -SIN, 3 * SIN - COS, 0, 1, 0, -2, SIN, 0, COS, -SIN - 3 * COS]
ENTRY = {"context": [0, 4], "target": [1, 2, 4]}


def encode_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG")
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def make_clip(key, size=(640, 360), frame_count=5, step=0.1, intrinsics=()):
    cameras = torch.tensor([[*intrinsics, *CAMERA_ROW[len(intrinsics) :]]] * frame_count, dtype=torch.float32)
    cameras[:, 9] -= step * torch.arange(frame_count)
    images = [to_pil_image(image).resize(size) for image in make_room_views(count=frame_count).views.images[0]]
    return {"key": key, "url": key, "cameras": cameras, "images": list(map(encode_jpeg, images))}


def write_chunk(directory, clips):
    directory.mkdir(parents=True)
    torch.save(clips, directory / "000000.torch")
    (directory / "index.json").write_text(json.dumps({clip["key"]: "000000.torch" for clip in clips}))
    return directory / "000000.torch"


def open_dataset(root, **options):
    return RealEstate(DataConfig(path=str(root), context_views=2, image_size=(20, 20)), RealEstateConfig(**options))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("re10k")
    unusable_clips = [
        make_clip("wide", intrinsics=[0.4]),
        make_clip("small", (320, 180)),
        make_clip("short", frame_count=4),
        make_clip("still", step=0),
    ]
    write_chunk(root / "test", [make_clip("good"), make_clip("null"), make_clip("unlisted"), *unusable_clips])
    index = dict.fromkeys(("good", "gone", "wide", "small", "short", "still"), ENTRY) | {"null": None}
    (root / "evaluation_index_re10k.json").write_text(json.dumps(index))
    (root / "evaluation_index_acid.json").write_text(json.dumps({"other": ENTRY}))
    training = [make_clip(key, (64, 36), 9) for key in "abcd"] + [make_clip("e", (64, 36), 3)]
    training[1]["url"] = "a"
    write_chunk(root / "train", training)
    return root


@pytest.mark.parametrize(
    "change",
    [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").replace(" ", "\t")],
    ids=["plain", "edited"],
)
def test_known_point_projects_to_expected_pixel(tmp_path, change):
    (tmp_path / "clip").mkdir()
    Image.new("RGB", (80, 48)).save(tmp_path / "clip/000017.png")
    lines = ["https://example.com/video", *(" ".join(map(str, [stamp, *CAMERA_ROW])) for stamp in (17, 18))]
    (tmp_path / "clip.txt").write_bytes(change("\n".join(lines) + "\n").encode())
    capture = core.open_capture(tmp_path / "clip.txt")
    # In camera coordinates, the point is (0, -0.2, 2).
    projection = core.project(
        core.frame_cameras(capture.frames, (48, 80)), torch.tensor([[[1 + 2 * SIN, 1.8, 3 + 2 * COS]]])
    )
    assert projection.place.flatten().tolist() == pytest.approx([0.5, 0.5 - 0.09], abs=1e-6)
    assert (projection.depth.item(), capture.absent) == (pytest.approx(2), ("18",))


def test_test_window_has_protocol_images_and_intrinsics(root):
    window, stored = open_dataset(root).window("test", 0), read_chunk(root / "test/000000.torch")["good"].images
    for views, numbers in ((window.context, ENTRY["context"]), (window.target.views, ENTRY["target"])):
        images = [Image.open(io.BytesIO(stored[number].numpy().tobytes())) for number in numbers]
        expected = np.stack([image.resize((455, 256), Image.Resampling.LANCZOS) for image in images])
        np.testing.assert_array_equal((255 * views.images[0].movedim(1, -1)).round(), expected[:, :, 99:355])
        intrinsics = [[0.5 * 455, 0, 128.5], [0, 0.9 * 256, 128], [0, 0, 1]]
        np.testing.assert_allclose(views.cameras.intrinsics[0, 0], intrinsics, atol=1e-4)
    assert not window.metric
    assert not window.target.depth.any()


def test_skipped_clips_are_counted_by_cause(smoke_run, root):
    report = core.evaluate(smoke_run, root)
    assert (report.split, list(report.evaluation.scenes)) == ("test", ["good"])
    stored = json.loads(report.metrics_file.read_text())
    assert stored["data"]["image_size"] == [256, 256]
    assert stored["skipped"] == {
        "clips in the index but not on disk": 1,
        "clips that are null in the index": 1,
        "clips that are not in the index": 1,
        "clips with a field of view above 100 degrees": 1,
        "clips whose frames are not 360x640": 1,
        "clips that lack a frame that the index names": 1,
        "clips whose context views are under 0.001 apart": 1,
    }
    output = assert_cli_succeeds("eval", smoke_run, "--data", root, "--set", "data.options.any_frame_size=true")
    assert "test, 2 windows" in output
    assert "Left out: 1 clips that are null in the index" in output


def test_external_images_match_reference_metrics_and_are_comparable(smoke_run, root, tmp_path):
    window = open_dataset(root).window("test", 0)
    rendered = core.load_scene_model(smoke_run)(window).prediction[0]
    (directory := tmp_path / "external/good/color").mkdir(parents=True)
    for number, image in zip(ENTRY["target"], rendered, strict=True):
        to_pil_image(image).save(directory / f"{number:06d}.png")
    external_metrics = core.score_images(tmp_path / "external", root, tmp_path / "scores").evaluation.rows

    predicted = [np.asarray(Image.open(path)).transpose(2, 0, 1) / 255 for path in sorted(directory.iterdir())]
    pairs = list(zip(window.target.views.images[0].double().numpy(), predicted, strict=True))
    ssim = {"win_size": 11, "gaussian_weights": True, "data_range": 1, "channel_axis": 0}
    assert external_metrics["model"]["psnr"] == pytest.approx(
        np.mean([peak_signal_noise_ratio(*pair) for pair in pairs])
    )
    assert external_metrics["model"]["ssim"] == pytest.approx(
        np.mean([structural_similarity(*p, **ssim) for p in pairs]), abs=1e-4
    )
    assert core.evaluate(smoke_run, root).evaluation.rows["model"] == pytest.approx(
        external_metrics["model"], abs=0.02
    )
    assert_cli_succeeds("compare", smoke_run, tmp_path / "scores", "--out", tmp_path / "plot.png")

    score = ("score", tmp_path / "external", "--data", root, "--out")
    assert "never rewritten" in assert_cli_fails(*score, tmp_path / "scores")
    Image.new("RGB", (128, 128)).save(directory / "000002.png")
    assert "000002.png is 128x128" in assert_cli_fails(*score, tmp_path / "again")
    (directory / "000002.png").unlink()
    assert "000002.png is missing" in assert_cli_fails(*score, tmp_path / "again")


@pytest.mark.parametrize("plugin", ["evidence_residual", "evidence_fine"])
def test_training_takes_two_views_and_needs_no_depth(plugin, root, tmp_path):
    arguments = ("train", "--plugin", plugin, "--preset", "smoke", "--data", root)
    assert "no metric scale" in assert_cli_fails(*arguments, "--metric")
    assert_cli_succeeds(*arguments, "--set", "sampler.curriculum.last_gap=2", "--out", tmp_path / "run")
    assert core.Run(tmp_path / "run").config.data.context_views == 2
    assert all(row["loss/depth"] == 0 < row["loss/color"] for row in read_log(tmp_path / "run"))


def test_training_shares_no_video_with_validation_and_keeps_targets_inside_the_gap(root):
    dataset = open_dataset(root, min_gap=4, max_gap=6)
    windows = [dataset.choose("train", index) for index in dataset.spread("train")]
    assert (dataset.scene_name("validation", 0), {selection.scene for selection in windows}) == ("a", {"c", "d"})
    assert dataset.skipped("train") == {
        "clips of a video that validation uses": 1,
        "clips shorter than a window": 1,
    }
    assert {last.number - first.number for first, last in (selection.context for selection in windows)} == {4, 5, 6}
    assert all(c.context[0].number < frame.number < c.context[1].number for c in windows for frame in c.target)


def test_run_keeps_its_validation_clip_when_clips_are_added_or_removed(tmp_path):
    def write_clip(key):
        write_text_clip(tmp_path / f"data/train/{key}.txt", make_room_views(ord(key), count=4).views)

    for key in "bcd":
        write_clip(key)
    run = tmp_path / "run"
    assert_cli_succeeds("train", "--preset", "smoke", "--steps", 1, "--data", tmp_path / "data", "--out", run)
    write_clip("a")
    assert list(core.evaluate(run).evaluation.scenes) == ["b"]
    for key in "ab":
        (tmp_path / f"data/train/{key}.txt").unlink()
    with pytest.raises(UserError, match="validation"):
        core.evaluate(run)


def test_chunk_cannot_execute_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save([Payload()], path := tmp_path / "000000.torch")
    with pytest.raises(UserError, match="other than tensors"):
        read_chunk(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda clip: clip["cameras"][:, :4].mul_(360), "pixel units"),
        (lambda clip: clip["cameras"][2, 6:9].mul_(2), "Frame 2 .* not a rotation"),
        (lambda clip: clip["cameras"][1, :1].fill_(torch.nan), "finite"),
        (lambda clip: clip["images"].pop(), "not a chunk"),
        (lambda clip: clip["images"].__setitem__(1, clip["images"][1][:-300]), "image a/1"),
    ],
)
def test_invalid_chunk_error_names_its_path(tmp_path, change, message):
    change(invalid_clip := make_clip("a", (64, 36), 4))
    path = write_chunk(tmp_path / "train", [invalid_clip])
    with pytest.raises(UserError, match=message) as error_info:
        (dataset := open_dataset(tmp_path)).window("validation", dataset.size("validation") - 1)
    assert str(path) in str(error_info.value)


def test_truncated_file_and_invalid_index_errors_name_their_paths(tmp_path):
    chunk, text = write_chunk(tmp_path / "train", [make_clip("a", (64, 36))]), tmp_path / "a.txt"
    write_text_clip(text, make_room_views(count=2).views)
    (index := tmp_path / "index.json").write_text('{"a": {"context": [0, -1], "target": [1]}}' + " " * 60)
    for path, read, message in (
        (chunk, read_chunk, "chunk"),
        (text, read_text_clip, "line 3"),
        (index, read_index, "entry"),
    ):
        path.write_bytes(path.read_bytes()[:-60])
        with pytest.raises(UserError, match=message) as error_info:
            read(path)
        assert str(path) in str(error_info.value)


@needs_samples
@pytest.mark.parametrize(("name", "counts"), [("re10k", (7194, 6474, 575)), ("acid", (1848, 1595, 132))])
def test_published_indices_have_known_counts(name, counts):
    index = read_index(SAMPLES / f"re10k/evaluation_index_{name}.json")
    usable = list(filter(None, index.values()))
    assert (len(index), len(usable), sum(bool({*e.context} & {*e.target}) for e in usable)) == counts
