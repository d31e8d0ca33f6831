"""The project and the example plugin, installed outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.helpers.paths import ROOT

pytestmark = pytest.mark.slow


def run_command(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    for name in ("core", "plugins", "contracts"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-m",
        "Snapshot",
        cwd=directory,
    )
    return directory


@pytest.fixture
def bin_directory(tmp_path):
    """The bin directory of a new environment, which gets only the dependencies that the project declares."""
    run_command(find_uv_bin(), "venv", "--python", sys.executable, tmp_path / "environment", cwd=tmp_path)
    return tmp_path / "environment/bin"


def install_requirements(bin_directory, *requirements):
    run_command(
        find_uv_bin(), "pip", "install", "--python", bin_directory / "python", *requirements, cwd=bin_directory
    )


def assert_trains_and_passes_checks(bin_directory, directory):
    assert str(bin_directory.parent) in run_command(
        bin_directory / "python", "-c", "import core; print(core.__file__)", cwd=directory
    )
    assert "constant depth" in run_command(
        bin_directory / "core", "train", "--plugin", "evidence_residual", "--preset", "smoke", cwd=directory
    )
    assert "evidence_residual" in run_command(bin_directory / "core", "check", cwd=directory)


def test_wheel_installs_with_example_plugin(repository, bin_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    run_command(find_uv_bin(), "build", "--python", sys.executable, "--out-dir", tmp_path, repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"core/py.typed", "contracts/py.typed", "plugins/legacy/py.typed"} <= names
    assert "plugins/__init__.py" not in names
    install_requirements(bin_directory, wheel)
    assert_trains_and_passes_checks(bin_directory, tmp_path)

    example = shutil.copytree(ROOT / "examples/edge_loss", tmp_path / "example")
    install_requirements(bin_directory, example, "pytest")
    assert "scene-state-edge-loss" in run_command(bin_directory / "core", "plugins", cwd=tmp_path)
    assert "edge" in run_command(bin_directory / "core", "check", "edge", cwd=tmp_path)
    assert " passed" in run_command(bin_directory / "pytest", cwd=example)
    run_command(
        bin_directory / "core", "train", "--preset", "smoke", "--loss", "edge", "--out", "run", cwd=tmp_path
    )
    assert "loss/edge/x" in (tmp_path / "run/metrics.jsonl").read_text()

    def read_cache_times():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "kernels").rglob("*") if path.is_file()}

    cache_times = read_cache_times()
    run_command(bin_directory / "core", "eval", "run", "--windows", 1, cwd=tmp_path)
    assert cache_times
    assert read_cache_times() == cache_times


def test_git_url_installs(repository, bin_directory, tmp_path):
    install_requirements(bin_directory, f"git+{repository.as_uri()}")
    assert_trains_and_passes_checks(bin_directory, tmp_path)
