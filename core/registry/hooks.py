"""Hook specifications. A plugin module implements some of them and is listed in the `scene_state` entry points."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

from core.plugin import PROJECT

if TYPE_CHECKING:
    import click

    from core.extension.architecture import Architecture
    from core.extension.context import ContextSampler, ContextTransform
    from core.extension.dataset import Dataset
    from core.extension.loss import Loss
    from core.extension.model import Model
    from core.extension.reader import CaptureReader
    from core.records import SceneState


hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def scene_state_architectures() -> Iterable[type[Architecture]]:
    """Return architectures, which encode context views into a state. `--plugin` selects one."""
    return ()


@hookspec
def scene_state_models() -> Iterable[type[Model]]:
    """Return models that are not architectures, such as video models. `--plugin` selects one."""
    return ()


@hookspec
def scene_state_states() -> Iterable[type[SceneState]]:
    """Return representations. A state file selects one by its class name, which must be unique."""
    return ()


@hookspec
def scene_state_losses() -> Iterable[type[Loss]]:
    """Return losses. `--loss` selects them."""
    return ()


@hookspec
def scene_state_datasets() -> Iterable[type[Dataset]]:
    """Return data sets. `data.name` selects one, or else the one that recognizes the `--data` path is used."""
    return ()


@hookspec
def scene_state_readers() -> Iterable[type[CaptureReader]]:
    """Return readers of capture formats. The one that recognizes a path is used."""
    return ()


@hookspec
def scene_state_samplers() -> Iterable[type[ContextSampler]]:
    """Return context samplers, which select earlier frames of a sequence. The config's `sampler` selects one."""
    return ()


@hookspec
def scene_state_transforms() -> Iterable[type[ContextTransform]]:
    """Return context transforms, such as dropout. The config's `transforms` selects them."""
    return ()


@hookspec
def scene_state_commands() -> Iterable[click.Command]:
    """Return subcommands of `core`. It is called only on entry points whose name ends in `commands`."""
    return ()
