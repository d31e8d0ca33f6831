"""Run the examples in the docs."""

import re
import shlex
import shutil

import pytest

import core
from contracts.gates.runner import GATES
from contracts.suite import discover_checks
from core.registry.discovery import HOOKS
from tests.helpers.cli import assert_cli_succeeds
from tests.helpers.paths import ROOT


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def read_code_blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL)


def test_plugin_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = re.findall(r"Save this as `(.*?)`", read_page("docs/plugins.md"))
    for name, code in zip(names, read_code_blocks("docs/plugins.md", "python"), strict=True):
        (tmp_path / name).write_text(code)
    outputs = [
        assert_cli_succeeds(*shlex.split(line)[1:])
        for block in read_code_blocks("docs/plugins.md", "sh")
        for line in block.splitlines()
    ]
    assert ["Checks: passed" in output for output in outputs] == [True, False, True, False, False]
    assert "loss/charbonnier" in next(tmp_path.glob("outputs/*/metrics.jsonl")).read_text()


def test_python_example(smoke_run, capture, monkeypatch):
    monkeypatch.chdir(capture.parent)
    shutil.copytree(smoke_run, "outputs/room")
    exec(read_code_blocks("docs/method.md", "python")[0], scope := {})
    assert scope["made_up"].shape == (1, 1, 240, 320)
    assert core.load_state("state.safetensors").context_cameras.count == 3


def test_example_config_and_capture(tmp_path):
    (tmp_path / "config.yaml").write_text(read_code_blocks("docs/training.md", "yaml")[0])
    (tmp_path / "transforms.json").write_text(read_code_blocks("docs/data.md", "json")[0])
    assert core.load_config(tmp_path / "config.yaml").options["evidence"]["confidence"] == "per_voxel"
    assert core.read_cameras(tmp_path / "transforms.json")[0].lens.width == 640


def test_references_list_every_hook_check_gate_and_loss_weight():
    assert all(f"| `{gate.name}` |" in read_page("docs/gates.md") for gate in GATES)
    assert all(f"| `{hook}` |" in read_page("docs/plugins.md") for hook in HOOKS)
    assert all(f"| `{check.name}` |" in read_page("docs/contracts.md") for check in discover_checks())
    for name, options in core.load_config(plugin="evidence_residual").losses.items():
        assert f"| `{name}` | {options['weight']:g} |" in read_page("docs/training.md")


@pytest.mark.parametrize("name", ["docs/hypersim.md", "docs/realestate.md", "docs/data.md"])
def test_data_commands_parse(name):
    """They need data that is not here, so each stops at its help, after its options have been recognised."""
    for line in filter(None, "".join(read_code_blocks(name, "sh")).splitlines()):
        assert "Usage:" in assert_cli_succeeds(*shlex.split(line, comments=True)[1:], "--help")


def test_encoding_examples(capture, monkeypatch):
    monkeypatch.chdir(capture.parent)
    exec("".join(read_code_blocks("docs/encoding.md", "python")), scope := {})
    assert scope["rendering"].support.shape == (1, 1, 48, 64)
    assert scope["refined"].harmonics.shape[1] == 9


def test_readme_example(capture, monkeypatch):
    monkeypatch.chdir(capture.parent)
    shutil.copytree(capture, "outputs/demo/capture")
    exec(read_code_blocks("README.md", "python")[0], scope := {})
    assert scope["made_up"].float().mean() < 0.02


def test_relative_links_lead_to_files_and_headings():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
                assert anchor in anchors, (page.name, path, anchor)
