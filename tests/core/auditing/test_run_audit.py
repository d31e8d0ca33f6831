"""`core audit RUN`."""

import json

import core
from core.auditing import Verdict, runner
from tests.helpers.audit import INVARIANTS, make_model_with_evidence
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds


def test_command_writes_results_and_never_rewrites_them(smoke_run, tmp_path):
    output = assert_cli_succeeds("audit", smoke_run, "--windows", 2, "--out", tmp_path)
    results = json.loads((tmp_path / "audit.json").read_text())["findings"]
    assert {results[name]["verdict"] for name in INVARIANTS} == {"holds"}
    assert all(result["summary"] in output for result in results.values())
    assert "never rewritten" in assert_cli_fails("audit", smoke_run, "--out", tmp_path)


def test_legacy_run_gets_the_applicable_diagnostics(legacy_run):
    results = core.audit(legacy_run, windows=1).findings
    assert {
        name: result.verdict for name, result in results.items() if result.verdict is not Verdict.NOT_APPLICABLE
    } == {
        "intervention_specificity": Verdict.HOLDS,
        "target_bypass": Verdict.HOLDS,
        "view_deletion": Verdict.MEASURED,
        "completion_gain": Verdict.MEASURED,
    }


def test_broken_invariant_fails_the_command_with_advice(smoke_run, tmp_path, monkeypatch):
    model = make_model_with_evidence(lambda evidence, *_: {"provenance": evidence.provenance / 2})
    monkeypatch.setattr(runner, "load_scene_model", lambda *_, **__: model)
    output = assert_cli_fails("audit", smoke_run, "--windows", 1, "--out", tmp_path)
    assert "Broken invariants: provenance" in output
    assert "Encode the capture again" in output
    assert "The invariant provenance is broken" in (tmp_path / "report.html").read_text()
