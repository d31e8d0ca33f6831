"""Lists plugin modules, and imports each separately so that a broken one affects no other."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.metadata import Distribution, EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import pluggy

from core.errors import PluginError, UserError, format_suggestion
from core.plugin import PROJECT
from core.registry import hooks

HOOKS = tuple(name for name in vars(hooks) if name.startswith(f"{PROJECT}_"))
DISTRIBUTION_NAME = "scene-state"
INSTALLATION_ROOT = Path(__file__).parents[2]


@attrs.frozen
class Source:
    """A module that implements hooks. `origin` is its distribution, or its path if it is a plugin file."""

    name: str
    origin: str
    load: Callable[[], Any]
    # The file of a module of this distribution, whose text tells what it registers without an import.
    builtin_path: Path | None = None

    def __str__(self) -> str:
        return f"'{self.name}' from {self.origin}"

    def may_mention(self, text: str) -> bool:
        """Return False only if this is a built-in module whose source code does not contain `text`."""
        return self.builtin_path is None or text.encode() in _read_source_code(self.builtin_path)

    def call_hooks(self, hook_names: Iterable[str]) -> dict[str, list[Any]]:
        """Import the module, and return the results of each of `hook_names`. Any failure is a `PluginError`."""
        try:
            manager = _create_plugin_manager(self.load())
            return {name: _call_hook(manager, name) for name in hook_names}
        except ModuleNotFoundError as error:
            cause = f"it needs the module '{error.name}', which is not installed."
        except (UserError, pluggy.PluginValidationError) as error:
            cause = str(error)
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
        raise PluginError(f"The plugin {self} cannot be loaded: {cause}")


def list_installed_sources() -> list[Source]:
    """Return the modules that installed distributions name in the `scene_state` entry-point group."""
    # Each access to a distribution's name parses its metadata file, which contains its README.
    format_origin = cache(_format_origin)
    return [
        _create_entry_point_source(entry_point, format_origin(entry_point.dist) or entry_point.module)
        for entry_point in entry_points(group=PROJECT)
    ]


def create_file_source(path: Path) -> Source:
    """Return the source for the Python file `path`."""
    if path.suffix != ".py" or not path.is_file():
        raise PluginError(f"The plugin file {path} is not an existing .py file.")
    return Source(path.stem, str(path), partial(_import_file, path.resolve()))


def _format_origin(distribution: Distribution | None) -> str | None:
    return f"{distribution.name} {distribution.version}" if distribution else None


def _create_entry_point_source(entry_point: EntryPoint, origin: str) -> Source:
    path = INSTALLATION_ROOT / f"{entry_point.module.replace('.', '/')}.py"
    is_builtin = origin.startswith(f"{DISTRIBUTION_NAME} ") and path.is_file()
    return Source(entry_point.name, origin, entry_point.load, path if is_builtin else None)


@cache
def _read_source_code(path: Path) -> bytes:
    return path.read_bytes()


def _import_file(path: Path) -> ModuleType:
    specification = importlib.util.spec_from_file_location(f"scene_state_file_{path.stem}", path)
    assert specification is not None
    assert specification.loader is not None
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _create_plugin_manager(module: Any) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(module)
    implemented_names = {caller.name for caller in manager.get_hookcallers(module) or ()}
    for name in implemented_names.difference(HOOKS):
        raise PluginError(f"'{name}' is not a hook. {format_suggestion(name, HOOKS)}")
    for name in set(dir(module)).intersection(HOOKS) - implemented_names:
        raise PluginError(f"'{name}' lacks the @hookimpl decorator.")
    if not implemented_names:
        raise PluginError(f"it implements no hook. Decorate one of these with @hookimpl: {', '.join(HOOKS)}.")
    return manager


def _call_hook(manager: pluggy.PluginManager, name: str) -> list[Any]:
    items: list[Any] = []
    for result in getattr(manager.hook, name)():
        if not isinstance(result, Iterable):
            raise PluginError(f"{name} must return a list, got {result!r}.")
        items += result
    return items
