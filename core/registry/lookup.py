"""Finds plugins by kind and name, and imports only the modules that a lookup needs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from core.errors import PluginError, format_suggestion
from core.extension.architecture import Architecture
from core.extension.context import ContextSampler, ContextTransform
from core.extension.dataset import Dataset
from core.extension.loss import Loss
from core.extension.model import Model
from core.extension.reader import CaptureReader
from core.plugin import Plugin
from core.records import SceneState, TensorRecord
from core.registry.discovery import Source, create_file_source, list_installed_sources
from core.registry.validation import find_declaration_error

BASE_CLASSES: Mapping[str, type[Plugin]] = {
    "scene_state_architectures": Architecture,
    "scene_state_models": Model,
    "scene_state_states": SceneState,
    "scene_state_losses": Loss,
    "scene_state_datasets": Dataset,
    "scene_state_readers": CaptureReader,
    "scene_state_samplers": ContextSampler,
    "scene_state_transforms": ContextTransform,
}
HOOK_BY_KIND = {base.kind: hook for hook, base in BASE_CLASSES.items()}
# `--plugin` selects both of these kinds, so they share one namespace.
TRAINABLE_KINDS = (Architecture.kind, Model.kind)


@attrs.frozen
class Entry:
    """A registered class and its source."""

    plugin: type[Any]
    source: Source

    @property
    def summary(self) -> str:
        """The first line of the plugin's docstring."""
        return (self.plugin.__doc__ or "").strip().partition("\n")[0]


class Registry:
    """The plugins in the Python `files` and, if `installed`, those of installed distributions.

    An installed module's error is raised only by a lookup that needs it. A built-in module is imported only by a
    lookup that it can match. Modules of other distributions are imported by the first lookup.
    """

    def __init__(self, files: Iterable[str | Path] = (), *, installed: bool = True) -> None:
        self._entries: list[Entry] = []
        self._load_errors: dict[Source, str] = {}
        self._unloaded_sources = list_installed_sources() if installed else []
        self.files = tuple(dict.fromkeys(Path(file).resolve() for file in files))
        file_sources = [create_file_source(path) for path in self.files]
        self._source_order = {source: index for index, source in enumerate(self._unloaded_sources + file_sources)}
        # The user named these files, so their errors are raised at once.
        for source in file_sources:
            self._register(source)

    @property
    def entries(self) -> list[Entry]:
        """All plugins. Reading this imports every plugin module."""
        self._load(lambda source: True)
        return self._entries

    def list_entries(self, *kinds: str) -> list[Entry]:
        """Return the plugins of `kinds`."""
        self._load(lambda source: _may_register(source, kinds))
        return [entry for entry in self._entries if entry.plugin.kind in kinds]

    def list_errors(self) -> list[str]:
        """Return a message for each module that failed to load, and for each name that is registered twice."""
        conflicts = [
            _describe_conflict(
                f"name '{entry.plugin.name}'", self._find_by_name(entry.plugin.name, [entry.plugin.kind])
            )
            for entry in self.entries
        ]
        conflicts += [
            _describe_conflict(
                f"class name '{record_type.__name__}'", self._find_by_class_name(record_type.__name__)
            )
            for entry in self.list_entries(SceneState.kind)
            for record_type in _list_record_types(entry)
        ]
        return [*self._load_errors.values(), *dict.fromkeys(filter(None, conflicts))]

    def entry(self, name: str, *kinds: str) -> Entry:
        """Return the entry of the plugin `name`, which must be unique and of one of `kinds`."""
        matches = self._find_by_name(name, kinds)
        if conflict := _describe_conflict(f"name '{name}'", matches):
            raise PluginError(conflict)
        if matches and matches[0].plugin.kind in kinds:
            return matches[0]
        known_names = {entry.plugin.name for entry in self.entries if entry.plugin.kind in kinds}
        if own_errors := [error for source, error in self._load_errors.items() if source.name == name]:
            raise PluginError(" ".join(own_errors))
        message = f"There is no {kinds[0] if len(kinds) == 1 else 'plugin'} named '{name}'."
        raise PluginError(" ".join([message, format_suggestion(name, known_names), *self._load_errors.values()]))

    def get(self, name: str, *kinds: str) -> type[Any]:
        """Return the class of the plugin `name`, which must be unique and of one of `kinds`."""
        return self.entry(name, *kinds).plugin

    def named(self, name: str) -> list[type[Any]]:
        """Return the plugins of any kind that are called `name`, or raise `PluginError` if there is none."""
        kinds = [entry.plugin.kind for entry in self._find_by_name(name, HOOK_BY_KIND)]
        return [self.get(name, kind) for kind in kinds] or [self.get(name, *HOOK_BY_KIND)]

    def find_reader(self, path: Path) -> type[CaptureReader] | None:
        """Return the reader that recognizes `path`, or None."""
        return self._find_by_path(CaptureReader.kind, path)

    def find_dataset(self, path: Path) -> type[Dataset] | None:
        """Return the data set that recognizes `path`, or None."""
        return self._find_by_path(Dataset.kind, path, self)

    def find_record_type(self, class_name: str) -> type[TensorRecord] | None:
        """Return the representation, or the nested record of one, whose class is called `class_name`, or None."""
        matches = self._find_by_class_name(class_name)
        if conflict := _describe_conflict(f"class name '{class_name}'", matches):
            raise PluginError(conflict)
        return matches[0].plugin if matches else None

    def list_bundled_runs(self) -> dict[str, list[Entry]]:
        """Return the plugins that declare each name in `bundled_runs`."""
        self._load(lambda source: source.may_mention("bundled_runs"))
        names = dict.fromkeys(name for entry in self._entries for name in entry.plugin.bundled_runs)
        return {name: [entry for entry in self._entries if name in entry.plugin.bundled_runs] for name in names}

    def find_bundled_run(self, name: str) -> Path | None:
        """Return the directory of the bundled run `name`, or None."""
        # A subclass inherits the runs of its parent, which is no conflict.
        matches = {Path(entry.plugin.bundled_runs[name]): entry for entry in self.list_bundled_runs().get(name, ())}
        if conflict := _describe_conflict(f"run name '{name}'", list(matches.values())):
            raise PluginError(conflict)
        return next(iter(matches), None)

    def _find_by_name(self, name: str, kinds: Collection[str]) -> list[Entry]:
        kinds = {*kinds, *TRAINABLE_KINDS} if set(kinds).intersection(TRAINABLE_KINDS) else kinds
        self._load(lambda s: _may_register(s, kinds) and (s.name == name or s.may_mention(f'name = "{name}"')))
        matches = [entry for entry in self._entries if entry.plugin.kind in kinds and entry.plugin.name == name]
        if _is_conclusive(matches):
            return matches
        return [entry for entry in self.list_entries(*kinds) if entry.plugin.name == name]

    def _find_by_class_name(self, class_name: str) -> list[Entry]:
        """Return one entry for each distinct record class called `class_name`, with that class as its `plugin`."""
        self._load(lambda source: _may_register(source, [SceneState.kind]) and source.may_mention(class_name))

        def find_matches(entries: Iterable[Entry]) -> list[Entry]:
            sources = {record_type: entry.source for entry in entries for record_type in _list_record_types(entry)}
            return [Entry(match, source) for match, source in sources.items() if match.__name__ == class_name]

        matches = find_matches(self._entries)
        return matches if _is_conclusive(matches) else find_matches(self.list_entries(SceneState.kind))

    def _find_by_path(self, kind: str, path: Path, *arguments: Any) -> type[Any] | None:
        matches = [entry for entry in self.list_entries(kind) if entry.plugin.recognises(path, *arguments)]
        matches = [entry for entry in matches if not entry.plugin.is_fallback] or matches
        if len(matches) > 1:
            names = " and ".join(f"'{entry.plugin.name}' from {entry.source.origin}" for entry in matches)
            raise PluginError(f"{path} is recognised by {names}. Give the path of one file, or set data.name.")
        return matches[0].plugin if matches else None

    def _load(self, is_needed: Callable[[Source], bool]) -> None:
        for source in list(filter(is_needed, self._unloaded_sources)):
            self._unloaded_sources.remove(source)
            try:
                self._register(source)
            except PluginError as error:
                self._load_errors[source] = str(error)

    def _register(self, source: Source) -> None:
        results = source.call_hooks(BASE_CLASSES)
        for hook, plugins in results.items():
            for plugin in plugins:
                if error := find_declaration_error(plugin, BASE_CLASSES[hook]):
                    raise PluginError(f"The plugin {source} cannot be loaded: {hook} returned {plugin!r}, {error}.")
        self._entries += [Entry(plugin, source) for plugins in results.values() for plugin in plugins]
        # The order must not depend on which lookups came first.
        self._entries.sort(key=lambda entry: self._source_order.get(entry.source, -1))


def _may_register(source: Source, kinds: Iterable[str]) -> bool:
    return any(source.may_mention(HOOK_BY_KIND[kind]) for kind in kinds)


def _is_conclusive(matches: Sequence[Entry]) -> bool:
    """Built-in plugins do not conflict with each other, so one that matches makes importing the others needless."""
    return any(entry.source.builtin_path for entry in matches)


def _list_record_types(entry: Entry) -> tuple[type[TensorRecord], ...]:
    return (entry.plugin, *entry.plugin.record_types) if entry.plugin.kind == SceneState.kind else ()


def _describe_conflict(subject: str, matches: Sequence[Entry]) -> str | None:
    if len(matches) < 2:
        return None
    sources = " and ".join(str(entry.source) for entry in matches)
    return f"The {subject} is registered by {sources}. Rename or uninstall one."
