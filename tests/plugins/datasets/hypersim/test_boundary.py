"""The evaluation boundary, tested through every command that reads data."""

import json
import shutil

import pytest
from filelock import FileLock

import core
from core.evaluation import runs
from core.io import load_tensors, save_tensors
from plugins.datasets.hypersim import frames
from plugins.datasets.hypersim.boundary import read_boundary, read_ledger, read_scene_list
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds

DIAGNOSTIC_SCENE, HOLDOUT_SCENE = "ai_900_003", "ai_900_004"


@pytest.fixture
def root(hypersim, tmp_path):
    (tmp_path / "diagnostic.txt").write_text(DIAGNOSTIC_SCENE)
    assert_cli_succeeds("data", "boundary", hypersim, "--diagnostic", tmp_path / "diagnostic.txt", "--expect", 1)
    return hypersim


@pytest.fixture
def run(smoke_run, tmp_path):
    return shutil.copytree(smoke_run, tmp_path / "run")


@pytest.fixture
def decoded_scenes(monkeypatch):
    """The scenes whose pixels have been read."""
    scenes, read_pixels = set(), frames.Trajectory.read_pixels

    def record_read(trajectory, *arguments):
        scenes.add(trajectory.scene_directory.name)
        return read_pixels(trajectory, *arguments)

    monkeypatch.setattr(frames.Trajectory, "read_pixels", record_read)
    return scenes


def build_holdout_command(run, root, *arguments):
    return ("eval", run, "--data", root, "--split", "holdout", *arguments)


def test_test_scenes_are_sealed_without_a_boundary(hypersim, run, tmp_path, decoded_scenes):
    for command in (
        ("eval", run, "--data", hypersim, "--split", "diagnostic"),
        ("encode", run, hypersim / DIAGNOSTIC_SCENE, "--out", tmp_path / "state"),
    ):
        assert "core data boundary" in assert_cli_fails(*command)
    assert "Exactly one of" in assert_cli_fails("data", "boundary", hypersim)
    assert not decoded_scenes
    assert "0 diagnostic scenes and 3 in the holdout" in assert_cli_succeeds(
        "data", "boundary", hypersim, "--none-evaluated"
    )


def test_invalid_list_is_rejected_and_boundary_is_immutable(hypersim, tmp_path):
    declare = ("data", "boundary", hypersim, "--diagnostic", list_path := tmp_path / "diagnostic.txt")
    for text, message in (
        ("ai_900_000", "not one of the 3 official"),
        (HOLDOUT_SCENE, "--expect 1"),
        ("x\nai_9", "line 2"),
    ):
        list_path.write_text(text)
        assert message in assert_cli_fails(*declare)
    assert read_boundary(hypersim) is None
    assert_cli_succeeds("data", "boundary", hypersim, "--none-evaluated")
    list_path.write_text(HOLDOUT_SCENE)
    assert "cannot be changed" in assert_cli_fails(*declare, "--expect", 1)


@pytest.mark.parametrize(
    "text",
    ['\ufeffscene_name\r\n"{}",\r\n\r\n{},\r\n', "# seen\n{}  # the first\n{}", "{}, {}", '["{}", "{}"]', "{}\r{}"],
)
def test_scene_list_accepts_common_formats(tmp_path, text):
    (tmp_path / "list").write_bytes(text.format(DIAGNOSTIC_SCENE, HOLDOUT_SCENE).encode())
    assert read_scene_list(tmp_path / "list") == [DIAGNOSTIC_SCENE, HOLDOUT_SCENE]


def test_no_command_reads_the_holdout_before_its_evaluation(root, run, tmp_path, monkeypatch, decoded_scenes):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/alias").symlink_to(root / HOLDOUT_SCENE)
    assert "core freeze" in assert_cli_fails(*build_holdout_command(run, root))
    assert_cli_succeeds("freeze", run)
    for command in (
        ("audit", run, "--data", root, "--split", "holdout"),
        ("audit", run, "--data", root / HOLDOUT_SCENE),
        ("eval", run, "--data", root / HOLDOUT_SCENE),
        ("eval", run, "--data", tmp_path / "links"),
        ("encode", run, root / HOLDOUT_SCENE, "--out", "state"),
        ("data", "check", root / HOLDOUT_SCENE),
        ("train", "--data", root / HOLDOUT_SCENE),
        ("train", "--data", root, "--set", "data.name=captures"),
    ):
        assert "sealed" in assert_cli_fails(*command)
    assert "scored whole" in assert_cli_fails(*build_holdout_command(run, root, "--windows", 1))
    assert "scored whole" in assert_cli_fails(*build_holdout_command(run, root, "--set", "data.options.stride=1"))
    assert_cli_succeeds("data", "check", root, "--scenes", 32)
    assert_cli_succeeds("train", "--plugin", "evidence_residual", "--preset", "smoke", "--steps", 1, "--data", root)
    assert_cli_succeeds("eval", run, "--data", root, "--split", "diagnostic")
    assert decoded_scenes == {f"ai_900_00{index}" for index in range(4)}
    assert read_ledger(root) is None
    assert len(list(tmp_path.glob("outputs/hypersim_er_smoke_*/model.safetensors"))) == 1


def test_holdout_is_evaluated_once(root, run, legacy_run, tmp_path):
    assert_cli_succeeds("freeze", run)
    report = core.evaluate(run, root, split="holdout")
    assert list(report.evaluation.scenes) == [HOLDOUT_SCENE, "ai_900_005"]
    ledger = (root / "holdout_ledger.json").read_text()
    assert json.loads(ledger)["results"]["rows"] == report.evaluation.rows

    assert_cli_succeeds("freeze", other_run := shutil.copytree(legacy_run, tmp_path / "other"))
    for frozen_run in (run, other_run):
        assert "only once" in assert_cli_fails(*build_holdout_command(frozen_run, root))
    assert (root / "holdout_ledger.json").read_text() == ledger
    assert "sealed" in assert_cli_fails("eval", run, "--data", root / HOLDOUT_SCENE)


def test_interrupted_evaluation_resumes_only_with_same_weights(root, run, legacy_run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    for frozen in (run, other_run := shutil.copytree(legacy_run, tmp_path / "other")):
        core.freeze(frozen)
    with monkeypatch.context() as patch:
        patch.setattr(runs, "score", interrupt)
        assert_cli_fails(*build_holdout_command(run, root))
    assert "Only that run's frozen weights" in assert_cli_fails(*build_holdout_command(other_run, root))
    with FileLock(root / ".holdout.lock"):
        assert "Another process" in assert_cli_fails(*build_holdout_command(run, root))
    assert_cli_succeeds(*build_holdout_command(run, root))
    assert len(read_ledger(root)["attempts"]) == 2


@pytest.mark.parametrize("changed", ["config", "weights"])
def test_run_modified_after_freezing_is_rejected(root, run, changed):
    assert_cli_succeeds("freeze", run)
    if changed == "config":
        (run / "config.yaml").write_text(
            (run / "config.yaml").read_text().replace("gate_floor: 0.25", "gate_floor: 0.5")
        )
    else:
        weights, _ = load_tensors(run / "model.safetensors", "weights")
        save_tensors(run / "model.safetensors", "weights", {name: 2 * value for name, value in weights.items()})
    assert f"in its {changed}" in assert_cli_fails(*build_holdout_command(run, root))
    assert f"in its {changed}" in assert_cli_fails("freeze", run)


def test_partial_holdout_is_rejected_before_ledger_entry(root, run):
    assert_cli_succeeds("freeze", run)
    shutil.rmtree(root / HOLDOUT_SCENE / "images/scene_cam_00_geometry_hdf5")
    assert "Only 8 of the holdout's 16 frames" in assert_cli_fails(*build_holdout_command(run, root))
    assert read_ledger(root) is None


def test_diagnostic_split_is_excluded_from_ranking(root, run, legacy_run, tmp_path):
    run_directories = (run, shutil.copytree(legacy_run, tmp_path / "other"))
    core.evaluate(run_directories[0], root), core.evaluate(run_directories[1], root)
    directories = [core.evaluate(path, root, split="diagnostic").metrics_file.parent for path in run_directories]
    assert "must not choose" in assert_cli_fails("compare", *directories, "--out", tmp_path / "plot.png")
    validation_psnr = core.evaluate(run, root).evaluation.rows["model"]["psnr"]
    core.evaluate(run, root, split="diagnostic")
    assert core.compare(run_directories).intervals[str(run)]["psnr"].mean == pytest.approx(validation_psnr)
