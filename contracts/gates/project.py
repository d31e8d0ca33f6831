"""Acceptance gates on the whole project. Most need a checkout and its development tools."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from contracts.gates.definition import GateContext
from contracts.outcomes import CannotRun, require
from core.runs import load_config

ROOT = Path(__file__).parents[2]
PACKAGES = ("core", "plugins", "contracts")
LEGACY_GOLDEN_TEST = "tests/plugins/legacy/test_golden.py"


def check_legacy_compatibility(context: GateContext) -> str:
    """A config that names no architecture selects legacy, and legacy's parameters and output are unchanged."""
    with TemporaryDirectory() as directory:
        (path := Path(directory) / "config.yaml").write_text("steps: 10\n")
        architecture = load_config(path, registry=context.registry).state_architecture
    require(architecture == "legacy", f"a config without state_architecture selects '{architecture}'")
    return _run_development_tool("pytest", "-q", LEGACY_GOLDEN_TEST)


def run_unit_tests(context: GateContext) -> str:
    """The unit tests pass."""
    return _run_development_tool("pytest", "-q", "-m", "not slow")


def run_ruff(context: GateContext) -> str:
    """Ruff reports no violation."""
    return _run_development_tool("ruff", "check", ".")


def compile_sources(context: GateContext) -> str:
    """Every source file compiles."""
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    for file in files:
        compile(file.read_bytes(), file, "exec")
    return f"{len(files)} files"


def run_cli_smoke_test(context: GateContext) -> str:
    """The command line trains the architecture on procedural rooms, and evaluates the run."""
    plugin_options = [f"--plugin-file={path}" for path in context.registry.files]
    with TemporaryDirectory() as directory:
        for arguments in (
            ("train", "--plugin", context.config.plugin, "--preset", "smoke", "--out", "run"),
            ("eval", "run", "--windows", "1"),
        ):
            _run_python(Path(directory), "-m", "core", *arguments, *plugin_options)
    return "trained and evaluated the smoke preset"


def _run_development_tool(tool: str, *arguments: str) -> str:
    if not ((ROOT / "pyproject.toml").is_file() and (ROOT / "tests").is_dir()):
        raise CannotRun("scene-state is not installed from a checkout")
    if find_spec(tool) is None:
        raise CannotRun(f"{tool} is not installed; it is in the dev extra")
    return _run_python(ROOT, "-m", tool, *arguments)


def _run_python(directory: Path, *arguments: str) -> str:
    """Run this interpreter in `directory` without the user's plugin files, and return its last line of output."""
    environment = {name: value for name, value in os.environ.items() if name != "SCENE_STATE_PLUGIN_FILES"}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    require(result.returncode == 0, " ".join((result.stdout + result.stderr).strip().splitlines()[-3:]))
    return result.stdout.strip().rpartition("\n")[2]
