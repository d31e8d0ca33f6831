"""`core data check`: validates a capture or a data set."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

import attrs

from core.data_validation.inspection import Inspection, inspect_capture
from core.data_validation.plotting import plot_cameras
from core.errors import UserError, format_counts
from core.extension import Dataset
from core.io import write_output_file
from core.io.plots import validate_plot_path
from core.registry import Registry, open_capture
from core.runs.configuration import load_config
from core.runs.factories import build_dataset

MAX_SCENES = 32


@attrs.frozen
class DataCheck:
    """The facts about the whole input by heading, the inspected scenes by name, and the plot of their cameras."""

    facts: dict[str, str]
    scenes: dict[str, Inspection]
    image_file: Path | None

    @property
    def problems(self) -> list[str]:
        """Every problem, prefixed with the name of its scene."""
        return [f"{name}: {problem}" for name, scene in self.scenes.items() for problem in scene.problems]


def check_data(
    path: str | Path,
    out: str | Path | None = None,
    *,
    metric: bool = False,
    pose_convention: str | None = None,
    scenes: int = 4,
    preset: str = "quick",
    overrides: Iterable[str] = (),
    registry: Registry | None = None,
) -> DataCheck:
    """Validate the capture at `path`, or the splits and up to `scenes` scenes of the data set there.

    `out` is a .png, .svg or .pdf file for a plot of the cameras. `metric` declares the poses to be in meters, and
    `pose_convention` is as in `open_capture`. `preset` and `overrides` (KEY=VALUE) give the volume and the windows.
    """
    path, registry = Path(path), registry or Registry()
    if not 1 <= scenes <= MAX_SCENES:
        raise UserError(f"`scenes` must be in [1, {MAX_SCENES}], got {scenes}.")
    data = {"path": str(path), "metric": metric, "pose_convention": pose_convention}
    config = load_config(preset=preset, data=data, overrides=overrides, registry=registry)
    if reader := registry.find_reader(path):
        capture = open_capture(path, pose_convention=config.data.pose_convention, registry=registry)
        facts, captures = {"format": reader.name}, {path.resolve().name: capture}
    else:
        dataset = build_dataset(config.data, registry)
        facts, captures = _describe_dataset(dataset), dict(dataset.sample_captures(scenes))

    plot_path = validate_plot_path(out) if out and captures else None
    with write_output_file(plot_path) if plot_path else nullcontext() as staged_path:
        inspections = {
            name: inspect_capture(capture, config.data.metric, config.volume) for name, capture in captures.items()
        }
        if staged_path:
            plot_cameras(inspections).savefig(staged_path)
    return DataCheck(facts, inspections, plot_path)


def _describe_dataset(dataset: Dataset) -> dict[str, str]:
    facts = {"format": dataset.name}
    for split, size in dataset.sizes().items():
        if size:
            dataset.window(split, 0).validate()
        skipped = dataset.skipped(split)
        facts[split] = "sealed" if split in dataset.sealed_splits else f"{size:,} windows"
        facts[split] += f". Left out: {format_counts(skipped)}" if skipped else ""
    return facts | dict(dataset.notes())
