"""The errors that a user can cause and fix. The command line prints them without a traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

MAX_LISTED_NAMES = 24


class UserError(Exception):
    """An error in a command, a config or an input file."""


class ContractError(UserError, ValueError):
    """A record's shapes or values violate its contract."""


class PluginError(UserError):
    """A plugin is missing, broken or ambiguous."""


def format_counts(counts: Mapping[str, int]) -> str:
    """Format `counts`, by cause, as one line."""
    return "; ".join(f"{cause}: {count:,}" for cause, count in counts.items())


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the `known` name closest to `name`, and lists them all if they are few."""
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1, cutoff=0)
    if not nearest:
        return "None is available."
    listed = f" (known: {', '.join(names)})" if len(names) <= MAX_LISTED_NAMES else ""
    return f"The nearest is '{nearest[0]}'{listed}."
