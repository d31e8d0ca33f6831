"""The base class of all plugins, and the hook decorator."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import attrs
import pluggy

PROJECT = "scene_state"
hookimpl = pluggy.HookimplMarker(PROJECT)


@attrs.frozen(kw_only=True)
class NoOptions:
    """The config of a plugin that has no options."""


class Plugin:
    """A named class with an attrs config. `core plugins` shows the first line of its docstring."""

    kind: ClassVar[str]
    name: ClassVar[str]
    Config: ClassVar[type[Any]] = NoOptions
    # Config overrides for runs that train this plugin or train on it, by preset name or "*" for all presets.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Finished, read-only run directories inside the plugin's package, by the name that replaces a run's path.
    bundled_runs: ClassVar[Mapping[str, Path]] = {}
    # True for a reader or data set that is used only if no other plugin recognizes the path.
    is_fallback: ClassVar[bool] = False
    # True if `forward` can be captured in a CUDA graph: it neither reads device values nor changes host state.
    capturable: ClassVar[bool] = False
    # The reason for each contract check that this plugin fails by design, by the name of the check.
    expected_failures: ClassVar[Mapping[str, str]] = {}
