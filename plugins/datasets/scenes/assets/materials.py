"""Distributions over materials, and the record that the shader reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plugins.datasets.scenes.assets.textures import VARIANT_COUNT, load_texture

# The gamma-encoded albedo is (color + palette @ pattern texel) * (1 + grain) * (1 + stain). Grain and stain are
# one detail texture at a high and a low frequency. Frequencies are in texture periods per meter.
MATERIAL = np.dtype(
    [
        ("color", "f4", 3),
        ("has_pattern", "i4"),
        ("palette", "f4", (3, 3)),
        ("textures", "i4", 2),  # bank rows of the pattern and the detail
        ("frequencies", "f4", 3),  # of the pattern, the grain and the stain
        ("log2_frequencies", "f4", 3),
        ("grain_contrast", "f4"),
        ("stain_contrast", "f4"),
        ("bump_strength", "f4"),
        ("specular", "f4"),
        ("shininess", "f4"),
        ("reflectance", "f4"),  # of the environment, at normal incidence
        ("emission", "f4"),
    ]
)
DETAIL_FAMILIES = ("noise", "noise", "noise", "dead_leaves")


class MaterialStyle(NamedTuple):
    """A distribution over materials. Pairs are the bounds of log-uniform variables."""

    families: tuple[str, ...]
    period: tuple[float, float]  # of the pattern, in meters
    contrast: tuple[float, float] = (0.05, 0.3)
    max_chroma: float = 0.6  # relative to the luminance contrast
    plain_probability: float = 0.2
    gloss_probability: float = 0.2
    detail_contrast: tuple[float, float] = (0.008, 0.07)
    reflectance: tuple[float, float] = (0.01, 0.08)


class MaterialRequest(NamedTuple):
    """One material to sample: its style, its gamma-encoded mean color, and a factor on its texture periods."""

    style: MaterialStyle
    color: np.ndarray
    scale: float
    emission: float


_ALL_FAMILIES = ("noise", "veins", "dead_leaves", "dead_leaves", "marks", "tiles", "cells", "repeats", "print")

GENERIC = MaterialStyle(_ALL_FAMILIES, (1, 6), max_chroma=0.9, plain_probability=0.3, gloss_probability=0.35)
PRINTED = MaterialStyle(("print", "print", "dead_leaves", "marks"), (1.2, 4), (0.12, 0.35), 1, 0.05, 0.4)
PAINT = MaterialStyle(("marks", "noise", "print"), (2, 8), (0.02, 0.2), 0.5, 0.5, 0.6, (0.004, 0.04))
WALL = MaterialStyle(
    ("noise", "marks", "tiles", "repeats", "veins"), (1, 5), (0.02, 0.15), 0.3, 0.7, 0.05, (0.002, 0.015)
)
FURNITURE = MaterialStyle(("veins", *_ALL_FAMILIES), (0.6, 3), (0.03, 0.2), 0.4, 0.4, 0.3, (0.004, 0.05))
FLOOR = MaterialStyle(
    ("tiles", "tiles", "veins", "noise", "repeats", "dead_leaves"), (1, 4), (0.03, 0.18), 0.25, 0.12, 0.4
)
MASONRY = MaterialStyle(("tiles", "tiles", "cells", "noise"), (1.5, 7), (0.03, 0.16), 0.3, 0.15, 0, (0.015, 0.07))
PAVEMENT = MaterialStyle(
    ("noise", "tiles", "cells", "marks", "dead_leaves"), (1.5, 8), (0.02, 0.14), 0.2, 0.1, 0.05, (0.015, 0.08)
)
NATURAL = MaterialStyle(("noise", "dead_leaves", "cells"), (1, 6), (0.05, 0.22), 0.4, 0, 0, (0.04, 0.14))
LEAF = MaterialStyle(("noise", "veins"), (0.4, 3), (0.03, 0.14), 0.6, 0, 0.3, (0.02, 0.08), (0.005, 0.02))
GLASS = MaterialStyle(("marks", "dead_leaves"), (4, 14), (0.05, 0.3), 0.2, 0.2, 1, (0.005, 0.03), (0.02, 0.25))


def sample_materials(
    random: np.random.Generator, requests: Sequence[MaterialRequest], min_detail_contrast: float = 0
) -> np.ndarray:
    """Sample one `MATERIAL` for each request. `min_detail_contrast` > 0 leaves no surface without texture."""
    count, materials = len(requests), np.zeros(len(requests), MATERIAL)
    styles, colors, scales, emissions = zip(*requests, strict=True)
    columns = dict(zip(MaterialStyle._fields, zip(*styles, strict=True), strict=True))

    def sample_range(name: str) -> np.ndarray:
        return np.exp(random.uniform(*np.log(columns[name]).T))

    materials["has_pattern"] = random.random(count) >= np.array(columns["plain_probability"]) / (
        1 + 50 * min_detail_contrast
    )
    palettes = random.normal(0, 0.8, (count, 3, 3)) * (random.random(count) * columns["max_chroma"])[:, None, None]
    palettes[:, :, 0] = 1 + 0.3 * palettes[:, :, 0]
    contrasts = sample_range("contrast")
    materials["color"], materials["emission"] = colors, emissions
    materials["palette"] = palettes * (contrasts[:, None] * (0.2 + 0.7 * materials["color"]))[..., None]
    choices = random.integers(1 << 30, size=(count, 2, 2)).tolist()
    materials["textures"] = [
        [
            load_texture(families[family % len(families)], variant % VARIANT_COUNT)
            for families, (family, variant) in zip((style.families, DETAIL_FAMILIES), choice, strict=True)
        ]
        for style, choice in zip(styles, choices, strict=True)
    ]
    relative_frequencies = np.exp2(random.uniform((0, 0, -3.5), (0, 2, -1.5), (count, 3)))
    materials["frequencies"] = relative_frequencies / (sample_range("period") * scales)[:, None]
    materials["log2_frequencies"] = np.log2(materials["frequencies"])
    materials["grain_contrast"] = np.maximum(sample_range("detail_contrast"), min_detail_contrast)
    materials["stain_contrast"] = np.maximum(sample_range("detail_contrast"), min_detail_contrast)
    materials["bump_strength"] = materials["grain_contrast"] * random.uniform(0, 3, count)
    is_glossy = random.random(count) < columns["gloss_probability"]
    materials["shininess"] = np.exp2(random.uniform(2.5, 7, count))
    materials["specular"] = is_glossy * random.uniform(0.01, 0.07, count) * np.sqrt(materials["shininess"])
    materials["reflectance"] = is_glossy * sample_range("reflectance")
    return materials
