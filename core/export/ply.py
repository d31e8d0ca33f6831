"""Writes binary PLY files with any vertex properties, including float64 coordinates."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Integer, Shaped
from numpy.typing import ArrayLike

PROPERTY_TYPES = {"uint8": "uchar", "float32": "float", "float64": "double"}


def name_columns(names: Iterable[str], values: ArrayLike) -> dict[str, Shaped[np.ndarray, " vertex"]]:
    """Split a (vertex, channel) array into one property for each of `names`."""
    return dict(zip(names, np.asarray(values).T, strict=True))


def write_ply(
    path: Path,
    properties: Mapping[str, Shaped[np.ndarray, " vertex"]],
    faces: Integer[np.ndarray, "face 3"] | None = None,
    comments: Iterable[str] = (),
) -> None:
    """Write the vertex `properties` in their order and data types, and the triangles `faces` if there are any."""
    dtype = [(name, values.dtype.newbyteorder("<")) for name, values in properties.items()]
    elements = [np.rec.fromarrays(list(properties.values()), dtype=dtype)]
    header = ["ply", "format binary_little_endian 1.0", *(f"comment {comment}" for comment in comments)]
    header.append(f"element vertex {len(elements[0])}")
    header += [f"property {PROPERTY_TYPES[values.dtype.name]} {name}" for name, values in properties.items()]
    if faces is not None:
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        elements.append(np.rec.fromarrays([np.full(len(faces), 3), faces], dtype=[("n", "u1"), ("i", "<i4", 3)]))
    with path.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode("ascii"))
        for element in elements:
            file.write(element.view(np.uint8))
