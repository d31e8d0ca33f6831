"""Pairs plugins with the checks that apply to them, for `core check` and for pytest."""

import importlib
import pkgutil
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import attrs

import contracts.checks
from contracts.adapters.data import DataAdapter
from contracts.adapters.modules import ArchitectureAdapter, LossAdapter, ModelAdapter
from contracts.adapters.representation import RepresentationAdapter
from contracts.outcomes import CannotRun, Check, Outcome, Status, Violation
from core.errors import PluginError
from core.plugin import Plugin
from core.progress import progress_bar
from core.registry import Registry

ADAPTERS: dict[str, Any] = {
    "architecture": ArchitectureAdapter,
    "model": ModelAdapter,
    "loss": LossAdapter,
    "representation": RepresentationAdapter,
    **dict.fromkeys(("dataset", "reader", "sampler", "transform"), DataAdapter),
}


@cache
def discover_checks() -> list[Check]:
    """Return every check that a module of `contracts.checks` defines."""
    names = (module.name for module in pkgutil.iter_modules(contracts.checks.__path__, "contracts.checks."))
    members = (value for name in names for value in vars(importlib.import_module(name)).values())
    return [value for value in members if isinstance(value, Check)]


@attrs.frozen
class PluginCheck:
    """One check of one plugin. Calling it is a pytest test."""

    plugin: type[Plugin]
    check: Check
    registry: Registry

    def run(self) -> Outcome:
        """Run the check. Any exception becomes a failed outcome."""
        status, message = self._execute_check()
        if status is Status.FAILED and (reason := self.plugin.expected_failures.get(self.check.name)):
            status, message = Status.EXPECTED_FAILURE, reason
        return Outcome(self.plugin.kind, self.plugin.name, self.check.name, status, message)

    def __call__(self) -> None:
        """Pass, fail, skip or xfail the running pytest test."""
        import pytest

        outcome = self.run()
        if outcome.status is Status.FAILED:
            pytest.fail(outcome.message, pytrace=False)
        if outcome.status is not Status.PASSED:
            (pytest.skip if outcome.status is Status.NOT_RUN else pytest.xfail)(outcome.message)

    def _execute_check(self) -> tuple[Status, str]:
        try:
            self.check.function(ADAPTERS[self.plugin.kind](self.plugin, self.registry))
        except CannotRun as reason:
            return Status.NOT_RUN, str(reason)
        except Exception as error:
            actual = str(error) if isinstance(error, Violation) else f"{type(error).__name__}: {error}"
            location = self._format_location(error)
            return Status.FAILED, f"Rule: {self.check.rule}\nSeen: {actual}{location}\nFix:  {self.check.fix}"
        return Status.PASSED, ""

    def _format_location(self, error: BaseException) -> str:
        """Return the file and line of the last traceback frame that is in the plugin's module."""
        locations = [
            f" (at {Path(frame.f_code.co_filename).name}:{line})"
            for frame, line in traceback.walk_tb((error.__cause__ or error).__traceback__)
            if frame.f_globals.get("__name__") == self.plugin.__module__
        ]
        return locations[-1] if locations else ""


def collect_checks(*plugins: str | type[Plugin], registry: Registry | None = None) -> list[PluginCheck]:
    """List the checks of `plugins`, which are names or classes. The default is every plugin in `registry`."""
    registry = registry or Registry()
    classes = [
        match for plugin in plugins for match in (registry.named(plugin) if isinstance(plugin, str) else [plugin])
    ]
    return [
        PluginCheck(plugin, check, registry)
        for plugin in (dict.fromkeys(classes) if plugins else [entry.plugin for entry in registry.entries])
        for check in discover_checks()
        if plugin.kind in check.kinds
    ]


def check_plugins(plugins: Iterable[str | type[Plugin]] = (), *, registry: Registry | None = None) -> list[Outcome]:
    """Run the checks of `plugins`. The default is all of `registry`, whose load errors are failures too."""
    registry, plugins = registry or Registry(), tuple(plugins)
    load_errors = [] if plugins else registry.list_errors()
    outcomes = [Outcome("", "(loading)", "loads", Status.FAILED, error) for error in load_errors]
    checks = collect_checks(*plugins, registry=registry)
    with progress_bar("Checking", len(checks)) as bar:
        for check in checks:
            bar.note(check.plugin.name)
            outcomes.append(check.run())
            bar.advance()
    return outcomes


def parametrize_with_checks(*plugins: str | type[Plugin], registry: Registry | None = None) -> Any:
    """Decorate `def test_contracts(check): check()`, giving one test for each of `plugins` and each check."""
    import pytest

    checks = collect_checks(*plugins, registry=registry)
    if not checks:
        raise PluginError("There is no plugin to check.")
    return pytest.mark.parametrize(
        "check", checks, ids=[f"{item.plugin.name}-{item.check.name}" for item in checks]
    )
