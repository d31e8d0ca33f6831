"""Renders the report's templates. All text is escaped, and all images are embedded."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL.Image import Image

from core.auditing.context import AuditContext, RunContext
from core.auditing.coverage import Coverage, compute_support_fractions
from core.auditing.diagnostics import DIAGNOSTICS
from core.auditing.report.panels import draw_support, draw_view_panels, draw_volume_slices, draw_window_panels
from core.auditing.report.plots import plot_calibration, plot_support_map, plot_training_curves
from core.auditing.results import DiagnosticResult
from core.auditing.state_files import StateContext
from core.auditing.viewpoints import Viewpoint
from core.extension.dataset import select_evenly_spaced
from core.records.rendering import SUPPORT_COLORS, Support
from core.runs import Run
from core.runs.logs import read_log

# The report shows this many windows, held-out frames and input frames.
MAX_SHOWN_VIEWS = 4


def render_state_report(
    name: str,
    context: StateContext,
    results: Mapping[str, DiagnosticResult],
    coverage: Coverage,
    viewpoints: Sequence[Viewpoint],
) -> str:
    """Return the HTML report of the state file `name`."""
    views = [
        {"name": view.name, "role": role, "groups": draw_view_panels(view)}
        for role, members in (("held out", context.samples), ("input", context.input_views))
        for view in select_evenly_spaced(members, MAX_SHOWN_VIEWS)
    ]
    fractions = {view: compute_support_fractions([view])["unobserved"] for view in viewpoints}
    overlays = {
        f"{view.name}: {fractions[view]:.0%} unobserved": draw_support(view)
        for view in sorted(viewpoints, key=lambda view: -fractions[view])
    }
    suggested = next(
        (view for view in viewpoints if coverage.suggestion and view.name == coverage.suggestion.description), None
    )
    overview = {}
    if viewpoints:
        overview["The viewpoints' surfaces from above"] = plot_support_map(
            [*context.input_views, *viewpoints], suggested
        )
    if suggested:
        overview[f"The suggested view, {suggested.name}"] = draw_support(suggested)
    return _render_template(
        "state.html", name, context, results, coverage, views=views, overview=overview, viewpoint_overlays=overlays
    )


def render_run_report(
    run: Run, context: RunContext, results: Mapping[str, DiagnosticResult], coverage: Coverage
) -> str:
    """Return the HTML report of `run`."""
    windows = [
        {
            "name": sample.name,
            "index": index,
            "volume": sample.state.volume,
            "groups": draw_window_panels(window, sample),
            "slices": draw_volume_slices(sample.state),
        }
        for index, window, sample in zip(
            context.window_indices[:MAX_SHOWN_VIEWS], context.windows, context.samples, strict=False
        )
    ]
    name, curves = Path(run.name).resolve().name, plot_training_curves(read_log(run.path))
    return _render_template(
        "run.html", name, context, results, coverage, run=run, windows=windows, training_curves=curves
    )


def _render_template(
    template: str,
    name: str,
    context: AuditContext,
    results: Mapping[str, DiagnosticResult],
    coverage: Coverage,
    **variables: Any,
) -> str:
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters["data_url"] = _encode_data_url
    return environment.get_template(template).render(
        name=name,
        context=context,
        results=results,
        coverage=coverage,
        diagnostics=DIAGNOSTICS,
        support_colors={value.name.lower(): SUPPORT_COLORS[value] for value in Support},
        calibration_plots=plot_calibration(results["calibration"].figures),
        **variables,
    )


def _encode_data_url(image: Image, image_format: str = "png") -> str:
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, image_format, compress_level=3, quality=90, subsampling=0)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
