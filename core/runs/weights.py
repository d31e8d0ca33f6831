"""Loads stored weights into a module without holding a second copy of them in memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor, nn

from core.errors import UserError
from core.io.tensor_files import open_tensors

MAX_CHUNK_BYTES = 16 * 2**20
MAX_LISTED_KEYS = 8


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the `tensors` whose names start with `prefix` and a dot, under their names without these."""
    return {name.removeprefix(f"{prefix}."): tensors[name] for name in tensors if name.startswith(f"{prefix}.")}


def load_weights(module: nn.Module, path: Path, content: str = "weights", prefix: str = "") -> None:
    """Load into `module` the tensors of the file `path` whose names start with `prefix`. They must fit exactly."""
    mismatch_message = f"{path} does not fit the run's config.yaml, or its plugin has changed."
    try:
        with open_tensors(path, content) as file:
            results = [module.load_state_dict(chunk, strict=False) for chunk in _iterate_chunks(file, prefix)]
    except RuntimeError as error:
        raise UserError(f"{mismatch_message} {error}") from None
    mismatched_keys = {
        "Missing": set.intersection(*(set(result.missing_keys) for result in results)),
        "Unexpected": {key for result in results for key in result.unexpected_keys},
    }
    for label, keys in mismatched_keys.items():
        if keys:
            raise UserError(f"{mismatch_message} {label} keys ({len(keys)}): {sorted(keys)[:MAX_LISTED_KEYS]}.")


def _iterate_chunks(tensors: Mapping[str, Tensor], prefix: str) -> Iterator[dict[str, Tensor]]:
    chunk: dict[str, Tensor] = {}
    byte_count = 0
    for name in tensors:
        if name.startswith(prefix):
            chunk[name.removeprefix(prefix)] = tensors[name]
            byte_count += chunk[name.removeprefix(prefix)].nbytes
        if byte_count >= MAX_CHUNK_BYTES:
            yield chunk
            chunk.clear()
            byte_count = 0
    yield chunk
