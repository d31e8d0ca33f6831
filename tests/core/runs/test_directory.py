"""Bundled runs, and the creation of run directories."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import core
from core.io import atomic
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.runs import load_run_weights

PLUGIN_SOURCE = """
from pathlib import Path
import core

class Bundling(core.Registry().get("legacy", "architecture")):
    name = "{name}"
    bundled_runs = {{"shipped": Path(__file__).parent / "{name}_run"}}

@core.hookimpl
def scene_state_architectures():
    return [Bundling]
"""


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def bundled_directory(legacy_run, tmp_path, monkeypatch):
    """The directory of a run that a plugin file bundles as "shipped". The working directory is empty."""
    directory = shutil.copytree(legacy_run, tmp_path / "package/acme_run", ignore=shutil.ignore_patterns("eval*"))
    (tmp_path / "package/acme.py").write_text(PLUGIN_SOURCE.format(name="acme"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("SCENE_STATE_PLUGIN_FILES", str(tmp_path / "package/acme.py"))
    return directory


def test_a_bundled_run_is_evaluated_by_name_or_path_and_never_modified(bundled_directory):
    files = read_files(bundled_directory)
    for number, reference in enumerate(("shipped", bundled_directory), 1):
        output = assert_cli_succeeds("eval", reference, "--windows", 1)
        assert f"outputs/bundled/shipped/evaluations/00{number}/metrics.json" in output
    assert "read-only" in assert_cli_fails("train", "--resume", "shipped")
    assert read_files(bundled_directory) == files


def test_training_starts_from_a_bundled_run(bundled_directory):
    options = ("--preset", "smoke", "--steps", 1, "--seed", 3, "--set", "optimizer.learning_rate=1e-9")
    assert_cli_succeeds(
        "train", *options, "--set", "validation_windows=1", "--start-from", "shipped", "--out", "run"
    )
    torch.testing.assert_close(
        load_run_weights(Path("run")), load_run_weights(bundled_directory), rtol=0, atol=1e-6
    )
    assert core.Run("run").config.start_from == "shipped"


def test_a_bundled_run_supplies_its_plugin_and_options_to_a_run_that_starts_from_it(smoke_run, bundled_directory):
    shutil.copy(smoke_run / "config.yaml", bundled_directory)
    registry = core.Registry([bundled_directory.with_name("acme.py")])
    config = core.load_config(preset="quick", start_from="shipped", registry=registry)
    assert (config.plugin, config.options) == ("evidence_residual", core.Run(smoke_run).config.options)
    assert core.load_config(plugin="legacy", start_from="shipped", registry=registry).plugin == "legacy"


def test_only_a_local_run_takes_precedence_over_a_bundled_one(bundled_directory):
    registry = core.Registry([bundled_directory.with_name("acme.py")])
    Path("shipped").mkdir()
    assert core.Run("shipped", registry=registry).path == bundled_directory
    shutil.copytree(bundled_directory, "shipped", dirs_exist_ok=True)
    run = core.Run("shipped", registry=registry)
    assert run.path == run.output_directory == Path("shipped")


def test_an_unknown_or_ambiguous_name_is_reported(bundled_directory):
    assert "shipped" in assert_cli_fails("eval", "shiped")
    Path("zenith.py").write_text(PLUGIN_SOURCE.format(name="zenith"))
    with pytest.raises(core.PluginError, match=r"run name 'shipped' is registered by 'acme'.* and 'zenith'"):
        core.Run("shipped", registry=core.Registry([bundled_directory.with_name("acme.py"), "zenith.py"]))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty"])
@pytest.mark.parametrize("write_index", range(3))
def test_a_run_that_is_killed_during_creation_does_not_block_its_directory(
    legacy_run, tmp_path, monkeypatch, exists, write_index
):
    config, registry, directory = core.Run(legacy_run).config, core.Registry(), tmp_path / "run"
    write_indices = iter(range(3))

    def kill_at_write(path):
        if next(write_indices) == write_index:
            # A killed process runs no cleanup code.
            monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)
            monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
            raise Killed

    if exists:
        directory.mkdir()
    monkeypatch.setattr(atomic, "sync_file", kill_at_write)
    with pytest.raises(Killed):
        core.Run.create(directory, config, registry, splits={"train": {"a": ["0"]}})
    monkeypatch.undo()
    assert directory.exists() == exists
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert core.Run.create(directory, config, registry).config == config
    assert sorted(path.name for path in directory.iterdir()) == ["config.yaml", "run.json"]


def test_a_directory_with_a_users_config_is_refused_without_advice_to_resume(tmp_path):
    (tmp_path / "config.yaml").write_text("steps: 1")
    message = assert_cli_fails("train", "--preset", "smoke", "--out", tmp_path)
    assert "not empty" in message
    assert "--resume" not in message
    assert read_files(tmp_path) == {tmp_path / "config.yaml": b"steps: 1"}
