"""The definition of a contract check, and its possible outcomes."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any

import attrs


class Violation(AssertionError):
    """A plugin broke a rule. The message gives the actual value."""


class CannotRun(Exception):
    """A precondition of a check is not met. The message names it."""


class Status(StrEnum):
    """The result of one check."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"
    EXPECTED_FAILURE = "expected failure"


@attrs.frozen
class Outcome:
    """One check of one plugin. For a failure, `message` gives the rule, the actual value and the usual fix."""

    kind: str
    plugin: str
    check: str
    status: Status
    message: str = ""


@attrs.frozen
class Check:
    """A function of a plugin adapter. `name` is its ID in tables, test IDs and `expected_failures`."""

    name: str
    function: Callable[[Any], None]
    kinds: tuple[str, ...]
    fix: str

    @property
    def rule(self) -> str:
        """The function's docstring, on one line."""
        return " ".join((self.function.__doc__ or "").split())


def define_check(name: str, *kinds: str, fix: str) -> Callable[[Callable[[Any], None]], Check]:
    """Declare the check `name` for plugins of these `kinds`. `fix` is shown when it fails."""
    return lambda function: Check(name, function, kinds, fix)


def require(condition: Any, message: str) -> None:
    """Raise `Violation` with `message` unless `condition` is true."""
    if not condition:
        raise Violation(message)
