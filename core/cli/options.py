"""Options that several commands share."""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from core.cli.conventions import pose_convention

if TYPE_CHECKING:
    from core.config.schema import RunConfig
    from core.registry.lookup import Registry

PATH = click.Path(path_type=Path)

plugin_files = click.option(
    "--plugin-file",
    "plugin_files",
    type=PATH,
    multiple=True,
    envvar="SCENE_STATE_PLUGIN_FILES",
    help="A Python file with plugins, used without installing it.",
)
device = click.option(
    "--device", default="auto", help="cpu, cuda or cuda:N. The default is CUDA if it is available."
)
metric = click.option("--metric", is_flag=True, help="The poses are in meters: keep the fixed voxel size.")
overrides = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="A config key, with dots for nesting."
)


def run_config(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `config_from` takes."""
    decorators = (
        click.option("--plugin", metavar="NAME", help="The architecture or model. The default is legacy."),
        click.option(
            "--preset", metavar="NAME", help="smoke, quick (the default), main, or standard for evidence_fine."
        ),
        click.option("--config", "file", type=PATH, help="A YAML file of changes to the preset."),
        click.option("--data", type=PATH, help="A data set. The default is procedural rooms."),
        metric,
        pose_convention,
        click.option("--loss", "losses", metavar="NAME", multiple=True, help="A loss to add to the preset's."),
        click.option("--steps", type=int, help="The number of micro-steps."),
        click.option("--seed", type=int, help="Seeds the weights and the order of the data."),
        click.option(
            "--start-from", metavar="RUN", help="Initialize the weights from a finished run, or pretrained."
        ),
        overrides,
    )
    for option in reversed(decorators):
        command = option(command)
    return command


def filter_given_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the `flags` that were given on the command line."""
    return {
        name: value for name, value in flags.items() if value is not None and value is not False and value != ()
    }


def config_from(
    registry: Registry, data: Path | None, metric: bool, pose_convention: str | None, **flags: Any
) -> RunConfig:
    """Build a run's config from the options of `run_config`."""
    from core.runs.configuration import load_config

    values: dict[str, Any] = {"path": str(data), "name": None} if data else {}
    values |= filter_given_options({"metric": metric, "pose_convention": pose_convention})
    return load_config(registry=registry, data=values, **filter_given_options(flags))


def evaluation_data(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that select the data on which a run is evaluated."""
    data = click.option("--data", type=PATH, help="Other data than the run's own.")
    split = click.option(
        "--split", metavar="NAME", help="The default is validation, or all windows of data that is new to the run."
    )
    return data(split(metric(command)))


def open_registry(files: tuple[Path, ...]) -> Registry:
    """Return a registry of the installed plugins and those in `files`."""
    if "torch" not in sys.modules:
        _import_torch_without_garbage_collection()
    from core.registry.lookup import Registry

    return Registry(files)


def _import_torch_without_garbage_collection() -> None:
    """Scanning the permanent objects that torch creates takes about a fifth of the time to import it and exit."""
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
    # torch's optimizers import triton, whose bindings report their types as leaked unless those are collected.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())


def split_list(text: str) -> list[str]:
    """Return the items of the comma-separated `text`."""
    return [item.strip() for item in text.split(",") if item.strip()]
