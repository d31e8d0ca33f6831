"""Audits a run or a state file, and writes audit.json and report.html."""

from pathlib import Path
from typing import Any

import attrs
import torch

from core.auditing.context import RunContext
from core.auditing.coverage import Coverage, compute_contributions, compute_coverage
from core.auditing.diagnostics import DIAGNOSTICS, run_diagnostics
from core.auditing.report.page import render_run_report, render_state_report
from core.auditing.results import DiagnosticResult, Verdict
from core.auditing.state_files import StateContext, load_state_context
from core.auditing.viewpoints import propose_viewpoints
from core.config.structuring import unstructure
from core.errors import UserError
from core.evaluation.runs import open_evaluation_data
from core.io import write_output_directory, write_versioned_json
from core.registry import Registry
from core.runs import Run, load_scene_model

MAX_WINDOWS = 256
FINDINGS_FILE, REPORT_FILE = "audit.json", "report.html"


@attrs.frozen
class Audit:
    """The results by diagnostic, what the states observed, the audited (height, width) sizes, and the files."""

    findings: dict[str, DiagnosticResult]
    coverage: Coverage
    image_sizes: list[tuple[int, int]]
    findings_file: Path
    report_file: Path

    @property
    def broken(self) -> dict[str, str]:
        """The names of the invariants that do not hold, and what to do about each."""
        results = self.findings.items()
        return {name: DIAGNOSTICS[name].advice for name, result in results if result.verdict is Verdict.BROKEN}


@torch.no_grad()
def audit(
    path: str | Path,
    data: str | Path | None = None,
    out: str | Path | None = None,
    *,
    split: str | None = None,
    metric: bool = False,
    pose_convention: str | None = None,
    windows: int = 8,
    device: str = "auto",
    registry: Registry | None = None,
) -> Audit:
    """Audit the run directory or the state file at `path`, and write the results to the directory `out`.

    For a state, `data` is the capture that it was encoded from, and up to `windows` input frames and as many
    held-out frames are rendered. `out` defaults to a directory beside the file, and an earlier audit is replaced.
    For a run, `windows` evenly spaced windows are encoded from the `split` of `data`, by default the run's own, and
    `metric` declares that its poses are in meters. `out` defaults to a new directory under `RUN/audits`.
    `pose_convention` overrides how the poses of `data` are read.
    """
    path, registry = Path(path), registry or Registry()
    if not 1 <= windows <= MAX_WINDOWS:
        raise UserError(f"`windows` must be in [1, {MAX_WINDOWS}], got {windows}.")
    if path.is_file() or path.suffix == ".safetensors":
        if split or metric:
            raise UserError(f"--split and --metric apply to a run, and {path} is a state.")
        context = load_state_context(path, data, windows, pose_convention, device, registry)
        return _audit_state(context, path, Path(out) if out else path.with_name(f"{path.stem}_audit"))

    run = Run(path, registry=registry)
    if out and any((Path(out) / name).exists() for name in (FINDINGS_FILE, REPORT_FILE)):
        raise UserError(
            f"{out} already holds an audit, and a run's results are never rewritten. Choose another --out."
        )
    model = load_scene_model(path, device=device, registry=registry)
    dataset, split = open_evaluation_data(run, data, split, metric, registry, pose_convention=pose_convention)
    return _audit_run(RunContext.from_dataset(model, dataset, split, windows), run, Path(out) if out else None)


def _audit_state(context: StateContext, path: Path, output_directory: Path) -> Audit:
    with write_output_directory(output_directory, (FINDINGS_FILE, REPORT_FILE)) as staging_directory:
        (state,), results = context.states, run_diagnostics(context)
        viewpoints = propose_viewpoints(context.input_views) if state.evidence else []
        fractions = zip(context.frame_names, compute_contributions(state), strict=True) if state.evidence else ()
        coverage = attrs.evolve(
            compute_coverage(context, viewpoints), contributions=dict(fractions), left_out=context.left_out
        )
        metadata = {
            "state": str(path.resolve()),
            "input_frames": [view.name for view in context.input_views],
            "held_out_frames": [sample.name for sample in context.samples],
        }
        result = _build_audit(context, results, coverage, output_directory)
        page = render_state_report(path.name, context, results, coverage, viewpoints)
        _write_files(staging_directory, result, metadata, page)
    return result


def _audit_run(context: RunContext, run: Run, output_directory: Path | None) -> Audit:
    results, coverage = run_diagnostics(context), compute_coverage(context)
    metadata = {
        "data": unstructure(context.dataset.data),
        "split": context.split,
        "windows": context.window_indices,
    }
    page = render_run_report(run, context, results, coverage)
    output_directory = output_directory or run.create_numbered_directory("audits")
    result = _build_audit(context, results, coverage, output_directory)
    with write_output_directory(output_directory, (FINDINGS_FILE, REPORT_FILE)) as staging_directory:
        _write_files(staging_directory, result, metadata, page)
    return result


def _build_audit(
    context: RunContext | StateContext, results: dict[str, DiagnosticResult], coverage: Coverage, directory: Path
) -> Audit:
    return Audit(results, coverage, context.image_sizes, directory / FINDINGS_FILE, directory / REPORT_FILE)


def _write_files(directory: Path, result: Audit, metadata: dict[str, Any], page: str) -> None:
    content = {name: value for name, value in attrs.asdict(result).items() if not isinstance(value, Path)}
    write_versioned_json(directory / FINDINGS_FILE, metadata | content)
    (directory / REPORT_FILE).write_text(page, encoding="utf-8", errors="replace")
