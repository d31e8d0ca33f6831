"""States and other records as self-contained safetensors files. A file names classes, never modules."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from core import records
from core.errors import ContractError, UserError
from core.io import load_tensors, save_tensors
from core.records import SceneState, TensorRecord
from core.registry.lookup import Registry
from core.storage.compaction import MIN_ELEMENT_COUNT, compact_tensors, expand_tensors


def save_record(record: TensorRecord, path: str | Path, **notes: Any) -> None:
    """Validate `record` and write it atomically to `path`. `notes` are stored in the header as JSON."""
    tensors: dict[str, Tensor] = {}
    layout = _describe_layout(record.validate(), tensors, "")
    tensors, encodings = compact_tensors(tensors)
    header = {"layout": layout, "encodings": encodings, "notes": notes}
    save_tensors(Path(path), _get_content_name(type(record)), tensors, **header)


def load_record[R: TensorRecord](path: str | Path, expected: type[R], *, registry: Registry | None = None) -> R:
    """Read a record of class `expected` onto the CPU, and validate its shapes and values.

    The file may name `expected`, the classes of `core.records`, and the representations in `registry`.
    """
    tensors, header = load_tensors(Path(path), _get_content_name(expected))
    known_types = _index_by_name([*(getattr(records, name) for name in records.__all__), expected])

    def find_type(name: str) -> type[TensorRecord]:
        if record_type := known_types.get(name) or (registry or Registry()).find_record_type(name):
            return record_type
        raise UserError(
            f"{path} holds a {name}, which no plugin registers. Install the plugin that defines it, "
            "or pass its file with --plugin-file."
        )

    try:
        tensors = expand_tensors(tensors, header.get("encodings", {}))
        record = _build_record(header["layout"], tensors, "", find_type).validate()
    except (ContractError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{path} disagrees with its header or its contract: {error}") from None
    if not isinstance(record, expected):
        raise UserError(f"{path} holds a {type(record).__name__}, not a {expected.__name__}.")
    return record


def save_state(state: SceneState, path: str | Path, **notes: Any) -> None:
    """Write `state` to `path`, so that it can be rendered without its run. `notes` go into the header."""
    save_record(state, path, **notes)


def load_state(path: str | Path, *, registry: Registry | None = None) -> SceneState:
    """Read a state onto the CPU. Its representation must be in `registry`, by default the installed plugins."""
    return load_record(path, SceneState, registry=registry)  # type: ignore[type-abstract]


def _index_by_name(candidates: Iterable[Any]) -> dict[str, type[TensorRecord]]:
    types = [value for value in candidates if isinstance(value, type) and issubclass(value, TensorRecord)]
    nested_types = [nested for value in types if issubclass(value, SceneState) for nested in value.record_types]
    return {value.__name__: value for value in (*nested_types, *types)}


def _get_content_name(record_type: type[TensorRecord]) -> str:
    return "state" if issubclass(record_type, SceneState) else record_type.__name__


def _describe_layout(record: TensorRecord, tensors: dict[str, Tensor], prefix: str) -> dict[str, Any]:
    """Return the JSON description of `record`, and add the tensors that it cannot derive to `tensors`."""
    layout: dict[str, Any] = {"type": type(record).__name__, "tensors": [], "records": {}, "values": {}}
    fields = attrs.asdict(record, recurse=False)
    derived = record.derive_fields(fields)
    for name, value in fields.items():
        if name in derived and value.numel() >= MIN_ELEMENT_COUNT and torch.equal(derived[name], value):
            layout.setdefault("derived", []).append(name)
        elif isinstance(value, Tensor):
            layout["tensors"].append(name)
            tensors[prefix + name] = value
        elif isinstance(value, TensorRecord):
            layout["records"][name] = _describe_layout(value, tensors, f"{prefix}{name}.")
        elif value is not None:
            layout["values"][name] = value
    return layout


def _build_record(
    layout: dict[str, Any], tensors: dict[str, Tensor], prefix: str, find_type: Callable[[str], type[TensorRecord]]
) -> TensorRecord:
    record_type, nested_layouts = find_type(layout["type"]), layout["records"].items()
    fields = {
        **{name: tensors[prefix + name] for name in layout["tensors"]},
        **{name: _build_record(nested, tensors, f"{prefix}{name}.", find_type) for name, nested in nested_layouts},
        **{name: tuple(value) if isinstance(value, list) else value for name, value in layout["values"].items()},
    }
    derived = record_type.derive_fields(fields) if "derived" in layout else {}
    return record_type(**fields, **{name: derived[name] for name in layout.get("derived", ())})
