"""Evaluation never scores a training frame as validation, however the data directory changes."""

import shutil

import pytest

import core
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.rooms import make_room_views

OVERRIDES = ("data.options.validate_frames=false", "steps=1")


def write_scene(directory, index):
    return core.write_capture(directory, core.LabelledViews(make_room_views(index).views))


def train_on(data, directory, **values):
    config = core.load_config(preset="smoke", data={"path": str(data)}, overrides=OVERRIDES, **values)
    return core.train(config, directory)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    return {name: write_scene(directory / name, index) for index, name in enumerate("abcd")}


@pytest.fixture
def data(scenes, tmp_path):
    """Scenes b, c and d, of which c is the validation scene. Adding scene a moves b into its position."""
    for name in "bcd":
        shutil.copytree(scenes[name], tmp_path / "data" / name)
    return tmp_path / "data"


@pytest.fixture
def report(data, tmp_path):
    report = train_on(data, tmp_path / "run")
    assert list(report.evaluation.scenes) == ["c"]
    return report


def test_adding_or_renaming_scenes_does_not_change_the_validation(report, data, scenes):
    shutil.copytree(scenes["a"], data / "a")
    assert core.evaluate(report.run).evaluation.scenes == report.evaluation.scenes
    (data / "c").rename(data / "z")
    (data / "b").rename(data / "c")
    assert core.evaluate(report.run).evaluation.scenes == {"z": report.evaluation.scenes["c"]}


def test_a_training_scene_is_not_validation_and_a_new_scene_is_scored_whole(report, data, scenes):
    assert "no validation split" in assert_cli_fails("eval", report.run, "--data", data / "b")
    assert "no validation split" in assert_cli_fails(
        "eval", report.run, "--data", scenes["b"], "--split", "validation"
    )
    assert core.evaluate(report.run, shutil.copytree(scenes["a"], data / "a"), windows=1).split == "all"


def test_a_run_does_not_resume_on_a_changed_training_split(report, data, scenes):
    (report.run / "model.safetensors").unlink()
    shutil.copytree(scenes["a"], data / "a")
    assert "training split" in assert_cli_fails("train", "--resume", report.run)
    shutil.rmtree(data / "a")
    assert_cli_succeeds("train", "--resume", report.run)


def test_a_run_without_recorded_splits_refuses_changed_validation_scenes(report, data, scenes):
    (report.run / "splits.json").unlink()
    assert list(core.evaluate(report.run, windows=1).evaluation.scenes) == ["c"]
    shutil.copytree(scenes["a"], data / "a")
    assert "may have trained on them" in assert_cli_fails("eval", report.run)


def test_a_fine_tuned_run_does_not_validate_on_the_training_frames_of_its_parent(report, data, scenes, tmp_path):
    shutil.copytree(scenes["a"], data / "a")
    with pytest.raises(core.UserError, match="no validation split"):
        train_on(data, tmp_path / "child", start_from=str(report.run))
    assert not (tmp_path / "child").exists()
