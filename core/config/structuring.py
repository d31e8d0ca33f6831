"""Converts plain mappings to attrs configs, strictly, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import Any, get_origin

import attrs
import cattrs

from core.errors import UserError, format_suggestion

_converter = cattrs.Converter(detailed_validation=False)


def _create_strict_hook(*accepted_types: type) -> Any:
    """Return a hook that rejects values that cattrs would coerce, such as 1.5 to 1 and "no" to True."""

    def convert_value(value: Any, expected_type: type) -> Any:
        if type(value) not in accepted_types or (expected_type is not str and not math.isfinite(value)):
            raise TypeError
        if expected_type is int and value != int(value):
            raise TypeError
        return expected_type(value)

    return convert_value


_converter.register_structure_hook(bool, _create_strict_hook(bool))
_converter.register_structure_hook(int, _create_strict_hook(int, float))
_converter.register_structure_hook(float, _create_strict_hook(int, float))
_converter.register_structure_hook(str, _create_strict_hook(str))


def structure[Config](values: Any, config_type: type[Config], key_path: str = "") -> Config:
    """Build a `config_type` from the mapping `values`. `key_path` is its dotted key in the run's config."""
    if not isinstance(values, Mapping):
        raise UserError(f"'{key_path}' must hold keys and values, but is {values!r}.")
    fields = attrs.fields_dict(attrs.resolve_types(config_type))  # type: ignore[type-var, arg-type]
    prefix = f"{key_path}." if key_path else ""
    arguments = {}
    for key, value in values.items():
        if key not in fields:
            raise UserError(f"Unknown config key '{prefix}{key}'. {format_suggestion(str(key), fields)}")
        expected_type = fields[key].type
        is_empty_section = value is None and (attrs.has(expected_type) or get_origin(expected_type) is dict)  # type: ignore[arg-type]
        arguments[key] = _convert_value({} if is_empty_section else value, expected_type, prefix + key)
    try:
        return config_type(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"Bad config{f' under {key_path!r}' if key_path else ''}: {error.args[0]}.") from None


def _convert_value(value: Any, expected_type: Any, key_path: str) -> Any:
    if attrs.has(expected_type):
        return structure(value, expected_type, key_path)
    try:
        return _converter.structure(value, expected_type or Any)
    except Exception:
        type_name = (
            expected_type.__name__ if isinstance(expected_type, type) else str(expected_type).replace("typing.", "")
        )
        raise UserError(f"'{key_path}' must be {type_name}, but is {value!r}.") from None


def unstructure(config: Any) -> dict[str, Any]:
    """Return `config` as plain values, including its defaults."""
    plain: dict[str, Any] = _converter.unstructure(config)
    return plain
