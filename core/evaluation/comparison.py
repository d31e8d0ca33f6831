"""Compares runs, with bootstrap confidence intervals over the scenes on which all of them were evaluated."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import bootstrap

from core.errors import UserError
from core.evaluation.runs import METRICS_NAME
from core.io.plots import save_plot
from core.io.versioned import read_versioned_json
from core.runs.location import find_bundled_run, get_bundled_output_directory, list_numbered_files

LOWER_IS_BETTER = ("abs_rel", "rmse", "normal_degrees", "mse", "lpips")
RANKING_METRICS = ("abs_rel", "psnr")
PROTOCOL_KEYS = ("name", "split", "windows", "metric", "context_views", "target_views", "image_size")

# The content of a metrics.json file.
type StoredEvaluation = dict[str, Any]


class Interval(NamedTuple):
    """A mean over scenes and its 95% confidence interval, whose bounds are NaN for a single scene."""

    mean: float
    low: float
    high: float


@attrs.frozen
class Comparison:
    """Intervals by run and metric, best run first. `gaps` holds the paired differences from the best run."""

    ranked_by: str
    scenes: int
    intervals: dict[str, dict[str, Interval]]
    gaps: dict[str, Interval]

    def plot(self, path: str | Path) -> None:
        """Write a plot with one panel for each metric to `path`."""
        metrics = list(next(iter(self.intervals.values())))
        figure = Figure(
            figsize=(2.5 + 1.9 * len(metrics), 1.1 + 0.4 * len(self.intervals)), dpi=130, layout="constrained"
        )
        panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
        for metric, panel in zip(metrics, panels, strict=True):
            mean, low, high = np.array([run[metric] for run in self.intervals.values()]).T
            panel.hlines(range(len(mean)), low, high)
            panel.plot(mean, range(len(mean)), "o")
            panel.set_title(f"{metric} {'↓' if metric in LOWER_IS_BETTER else '↑'}", parse_math=False)
        panels[0].set_yticks(range(len(self.intervals)), list(self.intervals), parse_math=False)
        panels[0].set_ylim(len(self.intervals) - 0.5, -0.5)
        save_plot(figure, path)


def compare(paths: Sequence[str | Path]) -> Comparison:
    """Compare `paths`, runs or evaluation directories, on the first one's latest protocol that all share."""
    evaluations = {str(path): _read_evaluations(Path(path)) for path in paths}
    if len(evaluations) < 2:
        raise UserError("Give at least two different runs to compare.")
    scenes_by_run = {name: evaluation["scenes"] for name, evaluation in _select_comparable(evaluations).items()}
    first_scenes = next(iter(scenes_by_run.values()))
    columns = {}
    for metric in dict.fromkeys(metric for metrics in first_scenes.values() for metric in metrics):
        common_scenes = [
            scene for scene in first_scenes if all(metric in scenes[scene] for scenes in scenes_by_run.values())
        ]
        if common_scenes:
            columns[metric] = {
                name: np.array([scenes[scene][metric] for scene in common_scenes])
                for name, scenes in scenes_by_run.items()
            }
    if not columns:
        raise UserError("These evaluations share no per-scene metric, so there is nothing to compare.")
    ranked_by = next(metric for metric in (*RANKING_METRICS, *columns) if metric in columns)
    ranking = columns[ranked_by]
    order = sorted(ranking, key=lambda name: ranking[name].mean(), reverse=ranked_by not in LOWER_IS_BETTER)
    return Comparison(
        ranked_by,
        len(first_scenes),
        {name: {metric: _compute_interval(column[name]) for metric, column in columns.items()} for name in order},
        {name: _compute_interval(ranking[name] - ranking[order[0]]) for name in order[1:]},
    )


def _compute_interval(values: np.ndarray) -> Interval:
    if len(values) < 2:
        return Interval(float(values.mean()), np.nan, np.nan)
    result = bootstrap(
        (values,), np.mean, n_resamples=2000, batch=100, method="percentile", rng=np.random.default_rng(0)
    )
    return Interval(float(values.mean()), *map(float, result.confidence_interval))


def _read_evaluations(path: Path) -> list[StoredEvaluation]:
    """Return the evaluations of the run `path`, latest first, or the one in the evaluation directory `path`."""
    files = list_numbered_files(path / "evaluations", METRICS_NAME) or list(path.glob(METRICS_NAME))
    if find_bundled_run(path):
        files = list_numbered_files(get_bundled_output_directory(path.name) / "evaluations", METRICS_NAME)
    if not files:
        raise UserError(f"{path} holds no evaluation. Run `core eval` on a finished run first.")
    evaluations = [read_versioned_json(file) for file in reversed(files)]
    if not (rankable := [evaluation for evaluation in evaluations if not evaluation.get("reporting_only")]):
        raise UserError(
            f"{path} was scored on the split '{evaluations[0]['split']}', which must not choose between models. "
            "Compare them on validation."
        )
    return rankable


def _select_comparable(evaluations: Mapping[str, list[StoredEvaluation]]) -> dict[str, StoredEvaluation]:
    for reference in next(iter(evaluations.values())):
        matches = {
            name: [candidate for candidate in candidates if _is_comparable(candidate, reference)]
            for name, candidates in evaluations.items()
        }
        if all(matches.values()):
            return {name: latest for name, (latest, *_) in matches.items()}
    raise UserError(_describe_mismatch({name: _get_protocol(latest) for name, (latest, *_) in evaluations.items()}))


def _get_protocol(evaluation: StoredEvaluation) -> dict[str, Any]:
    settings = evaluation["data"] | evaluation
    return {key: settings[key] for key in PROTOCOL_KEYS}


def _get_baseline_metrics(evaluation: StoredEvaluation) -> dict[tuple[str, str], float]:
    baselines = {row: metrics for row, metrics in evaluation["rows"].items() if not row.startswith("model")}
    return {(row, name): value for row, metrics in baselines.items() for name, value in metrics.items()}


def _is_comparable(first: StoredEvaluation, second: StoredEvaluation) -> bool:
    """Baseline metrics depend only on the data, so they identify it independently of its path."""
    first_baselines, second_baselines = _get_baseline_metrics(first), _get_baseline_metrics(second)
    return (
        _get_protocol(first) == _get_protocol(second)
        and first["scenes"].keys() == second["scenes"].keys()
        # LPIPS is optional, so only one of the two may have it.
        and all(name == "lpips" for _, name in first_baselines.keys() ^ second_baselines.keys())
        and all(
            math.isclose(first_baselines[key], second_baselines[key], rel_tol=1e-4)
            for key in first_baselines.keys() & second_baselines.keys()
        )
    )


def _describe_mismatch(protocols: dict[str, dict[str, Any]]) -> str:
    first = next(iter(protocols.values()))
    keys = [key for key in first if any(protocol[key] != first[key] for protocol in protocols.values())]
    details = [
        f"{name}: {', '.join(f'{key}={protocol[key]}' for key in keys)}" for name, protocol in protocols.items()
    ]
    cause = "; ".join(details) if keys else "the settings are the same, but the images or cameras are not"
    return (
        f"These runs were not scored on the same data and protocol, so they cannot be ranked ({cause}). "
        "Run `core eval` on each with the same --data, --split and --windows."
    )
