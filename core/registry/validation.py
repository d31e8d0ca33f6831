"""Validates the declarations of a plugin class once, at registration."""

import inspect
from collections.abc import Mapping
from os import PathLike
from typing import Any

import attrs

from core.extension.declarations import describe_invalid_name_set, is_name_collection
from core.extension.loss import GRADIENT_DESTINATIONS, Loss
from core.plugin import Plugin

# The type and the description of the values of each attribute that maps names to values.
MAPPING_ATTRIBUTES: Mapping[str, tuple[Any, str]] = {
    "presets": (Mapping, "config overrides"),
    "bundled_runs": (str | PathLike, "run directories"),
    "expected_failures": (str, "reasons"),
}


def find_declaration_error(plugin: Any, base: type[Plugin]) -> str | None:
    """Return a relative clause that describes why `plugin` is not a valid subclass of `base`, or None."""
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        return f"which is not a subclass of {base.__name__}"
    if not (isinstance(name := getattr(plugin, "name", None), str) and name.replace("-", "_").isidentifier()):
        return "which needs a `name` of letters, digits, hyphens and underscores"
    if inspect.isabstract(plugin):
        return f"which does not implement {', '.join(sorted(vars(plugin)['__abstractmethods__']))}"
    if not (isinstance(plugin.Config, type) and attrs.has(plugin.Config)):
        return "whose Config is not an attrs class"
    if issubclass(plugin, Loss) and not issubclass(plugin.Config, Loss.Config):
        return "whose Config is not a subclass of LossConfig"
    for attribute, (value_type, description) in MAPPING_ATTRIBUTES.items():
        mapping = getattr(plugin, attribute)
        if not (isinstance(mapping, Mapping) and all(isinstance(v, value_type) for v in mapping.values())):
            return f"whose `{attribute}` must map names to {description}, got {mapping!r}"
    return find_name_set_error(plugin)


def find_name_set_error(plugin: type[Plugin]) -> str | None:
    """Return a relative clause that describes an invalid set of names in `plugin`, such as its `needs`, or None."""
    for attribute in getattr(plugin, "name_set_attributes", ()):
        value = getattr(plugin, attribute)
        if isinstance(value, property):
            continue
        if not is_name_collection(value):
            return f"whose {describe_invalid_name_set(attribute, value)}"
        if attribute == "trains" and not value <= GRADIENT_DESTINATIONS:
            return f"whose `trains` must be a subset of {sorted(GRADIENT_DESTINATIONS)}, got {sorted(value)}"
    return None
