"""Reads, writes and merges config values."""

import io
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from core.config.schema import RunConfig
from core.config.structuring import unstructure
from core.errors import UserError


def merge_mappings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings, with later `layers` taking precedence. An empty section overrides nothing."""
    merged: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        is_nested = isinstance(merged.get(key), Mapping) and (value is None or isinstance(value, Mapping))
        merged[key] = merge_mappings(merged[key], value or {}) if is_nested else value
    return merged


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse `overrides` of the form "dotted.key=YAML value" into one nested mapping."""
    parsed: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"An override must look like KEY=VALUE, but got '{override}'.")
        value = _parse_yaml(text, f"The value in '{override}'")
        parsed = merge_mappings(
            parsed, reduce(lambda inner, name: {name: inner}, reversed(key.strip().split(".")), value)
        )
    return parsed


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file `path`."""
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold keys and values, such as 'steps: 100'.")
    return values or {}


def to_yaml(config: RunConfig) -> str:
    """Return `config` as YAML that `load_config` reads back unchanged."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(unstructure(config), text)
    return text.getvalue()


def _parse_yaml(text: str | bytes, description: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise UserError(f"{description} is not valid YAML: {error}") from None
