"""Safetensors files with a format version and checksums, which are written and read one tensor at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from core.errors import UserError
from core.io.atomic import atomic_write_path
from core.io.outputs import write_output_file
from core.io.versioned import FORMAT_VERSION, require_supported_version

METADATA_KEY = "scene_state"
CHECKSUMS_KEY = "scene_state_checksums"
DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


class TensorFile(Mapping[str, Tensor]):
    """An open tensor file. Each lookup reads one tensor onto the CPU and verifies its checksum."""

    def __init__(self, path: Path, handle: Any) -> None:
        self.path, self._handle = path, handle
        metadata = handle.metadata() or {}
        header_text = metadata.get(METADATA_KEY, "{}")
        self.header: dict[str, Any] = dict(json.loads(header_text))
        self._names = dict.fromkeys(handle.offset_keys())
        # Version 0.1 wrote no checksums.
        self._checksums: dict[str, str] | None = None
        if CHECKSUMS_KEY in metadata:
            header_checksum, self._checksums = json.loads(metadata[CHECKSUMS_KEY])
            if header_checksum != _compute_header_checksum(header_text, self._names):
                raise UserError(f"{path} is damaged: its header does not match its checksum.")

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        tensor: Tensor = self._handle.get_tensor(name)
        if self._checksums is not None and self._checksums.get(name) != _compute_tensor_checksum(tensor):
            raise UserError(f"{self.path} is damaged: the tensor '{name}' does not match its checksum.")
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextmanager
def open_tensors(path: Path, content: str) -> Iterator[TensorFile]:
    """Open the tensor file `path`, whose header must name `content`, without reading its tensors."""
    if not path.is_file():
        raise UserError(
            f"Expected a {content} file at {path}, but there is {'a directory' if path.is_dir() else 'none'}."
        )
    try:
        # Unlike a memory map, `pread` keeps no second copy resident, and its tensors outlive changes to the file.
        handle = safe_open(path, "pt", backend="pread")
        file = TensorFile(path, handle)
    except (SafetensorError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged or is not a safetensors file: {error}.") from None
    with handle:
        if file.header.get("content") != content:
            raise UserError(
                f"{path} is not a {content} file: it holds {file.header.get('content', 'other tensors')}."
            )
        require_supported_version(file.header.get("format_version"), path)
        yield file


def read_header(path: Path, content: str) -> dict[str, Any]:
    """Return the header of the tensor file `path`, which must name `content`."""
    with open_tensors(path, content) as file:
        return file.header


def load_tensors(path: Path, content: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the verified tensors and the header of the tensor file `path`, which must name `content`."""
    with open_tensors(path, content) as file:
        return dict(file), file.header


def find_tensor_file_error(path: Path, content: str) -> UserError | None:
    """Return the error that loading `path` as `content` would raise, or None if the file is intact."""
    try:
        with open_tensors(path, content) as file:
            for name in file:
                file[name]
    except UserError as error:
        return error
    return None


def save_tensors(path: Path, content: str, tensors: Mapping[str, Tensor], **header: Any) -> None:
    """Write `tensors` atomically to `path`. `content` names the kind of file, and `header` is stored as JSON.

    `safetensors.torch.save_file` is not used, because it copies all device tensors to the host before it writes.
    """
    header_text = json.dumps({"content": content, "format_version": FORMAT_VERSION, **header})
    # Descending element size keeps each tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])))
    # A checksum has a fixed length, so placeholders give the final size of the index.
    checksums = dict.fromkeys(tensors, xxhash.xxh3_64_hexdigest(b""))
    with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as file:
        file.seek(len(_format_index(tensors, header_text, checksums)))
        for name, tensor in tensors.items():
            host_tensor = tensor.detach().cpu().contiguous()
            checksums[name] = _compute_tensor_checksum(host_tensor)
            file.write(_view_as_bytes(host_tensor))
        file.seek(0)
        file.write(_format_index(tensors, header_text, checksums))


def write_tensor_output(path: str | Path, content: str) -> AbstractContextManager[Path]:
    """Return `write_output_file` for a tensor file. It may replace only an intact file of the same `content`."""
    return write_output_file(
        path, is_replaceable=lambda existing: find_tensor_file_error(existing, content) is None
    )


def _format_index(tensors: Mapping[str, Tensor], header_text: str, checksums: Mapping[str, str]) -> bytes:
    """Return the length-prefixed JSON index with which a safetensors file starts."""
    checksums_text = json.dumps([_compute_header_checksum(header_text, tensors), checksums])
    index: dict[str, Any] = {"__metadata__": {METADATA_KEY: header_text, CHECKSUMS_KEY: checksums_text}}
    ends = accumulate(tensor.nbytes for tensor in tensors.values())
    for (name, tensor), end in zip(tensors.items(), ends, strict=True):
        offsets = [end - tensor.nbytes, end]
        index[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    encoded = json.dumps(index, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded


def _view_as_bytes(tensor: Tensor) -> memoryview:
    # `as_strided` also normalizes the arbitrary stride that a contiguous tensor of one element may have.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _compute_tensor_checksum(tensor: Tensor) -> str:
    digest = xxhash.xxh3_64(f"{DTYPE_NAMES[tensor.dtype]}{list(tensor.shape)}".encode())
    digest.update(_view_as_bytes(tensor))
    return digest.hexdigest()


def _compute_header_checksum(header_text: str, tensors: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([header_text, sorted(tensors)]).encode())
