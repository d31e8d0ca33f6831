"""Procedural materials: their distribution, and their albedo at a texture coordinate."""

import colorsys
import math
from typing import Any

import numpy as np

from core.kernels import inlined

NOISE, BLOTCHES, PLANKS, TILES, PATCHWORK = range(5)
DECAL_SCALE_COUNT = 3

MATERIAL = np.dtype(
    [
        ("base_color", "f4", 3),
        ("pattern_color", "f4", 3),
        ("pattern", "i4"),
        ("frequency", "f4"),  # cycles per meter
        ("stretch", "f4"),  # the frequency along v, relative to that along u
        ("specular", "f4"),
        ("emission", "f4"),
        ("reflectance", "f4"),  # at normal incidence
        ("decal_probability", "f4"),  # for each cell of `DECAL_SCALE_COUNT` grids
    ]
)


def _sample_color(random: np.random.Generator, is_pale: bool) -> np.ndarray:
    hue, saturation, value = random.random(3)
    saturation, value = (
        (0.35 * saturation**2, 0.55 + 0.4 * value) if is_pale else (0.8 * saturation**1.5, 0.08 + 0.85 * value)
    )
    return np.array(colorsys.hsv_to_rgb(hue, saturation, value))


def sample_material(
    random: np.random.Generator, *, plain_probability: float, is_pale: bool = False, emission: float = 0
) -> tuple:
    """Sample a row of `MATERIAL`, which has almost no texture with `plain_probability`."""
    base_color = _sample_color(random, is_pale)
    pattern_color = (
        _sample_color(random, is_pale=False) if random.random() < 0.5 else base_color * random.uniform(0.2, 0.7)
    )
    if random.random() < plain_probability:
        pattern_color = base_color + (pattern_color - base_color) * random.uniform(0, 0.08)
    elif random.random() < 0.5:
        pattern_color = base_color + (pattern_color - base_color) * random.uniform(0.15, 0.6)
    frequency = math.exp(random.uniform(math.log(1.2), math.log(12)))
    specular = random.uniform(0.1, 0.6) if random.random() < 0.25 else 0
    pattern, stretch = random.integers(5), random.uniform(0.1, 1)
    return base_color, pattern_color, pattern, frequency, stretch, specular, emission, 0, 0


@inlined
def _hash_lattice(x: int, y: int) -> float:
    """Hash a lattice point to [0, 1)."""
    state = (x * 374761393 + y * 668265263) & 0xFFFFFFFF
    state = ((state ^ (state >> 13)) * 1274126177) & 0xFFFFFFFF
    return ((state ^ (state >> 16)) & 0xFFFF) / 65536


@inlined
def _compute_value_noise(u: float, v: float, filter_width: float) -> float:
    """Sum zero-mean octaves of value noise, without those finer than `filter_width`, in lattice cells."""
    total, amplitude = 0.0, 1.0
    for _ in range(4):
        if filter_width > 1:
            break
        x, y = math.floor(u), math.floor(v)
        weight_u, weight_v = u - x, v - y
        top = _hash_lattice(x, y) * (1 - weight_u) + _hash_lattice(x + 1, y) * weight_u
        bottom = _hash_lattice(x, y + 1) * (1 - weight_u) + _hash_lattice(x + 1, y + 1) * weight_u
        total += amplitude * min(1.0, 2 - 2 * filter_width) * (top + (bottom - top) * weight_v - 0.5)
        u, v, filter_width, amplitude = 2.1 * u + 7.3, 2.1 * v + 1.9, 2.1 * filter_width, 0.65 * amplitude
    return total


@inlined
def _compute_joint_coverage(position: float, filter_width: float) -> float:
    """Return the fraction of a pixel of `filter_width` that the line at each integer `position` covers."""
    width = max(filter_width, 0.05)
    return max(0.0, 1 - abs(position - math.floor(position + 0.5)) / width) * 0.05 / width


@inlined
def _compute_pattern_weight(material: Any, u: float, v: float, footprint: float) -> float:
    """Return the weight of the pattern color at (u, v), for a pixel that spans `footprint` meters."""
    filter_width = footprint * material.frequency
    u, v = u * material.frequency, v * material.frequency * material.stretch
    grain = _compute_value_noise(u, v, filter_width)
    if material.pattern == NOISE:
        weight = 0.5 + grain
    elif material.pattern == BLOTCHES:
        weight = 0.5 + grain / max(filter_width, 0.08)
    else:
        row = math.floor(v) if material.pattern != PLANKS else 0
        cell = (_hash_lattice(math.floor(u), row) - 0.5) * max(0.0, 1 - filter_width)
        if material.pattern == PATCHWORK:
            weight = 0.5 + 1.4 * cell + 0.3 * grain
        else:
            joints = _compute_joint_coverage(u, filter_width) + (
                _compute_joint_coverage(v, filter_width) if material.pattern == TILES else 0.0
            )
            weight = 0.25 + 0.3 * cell + 0.3 * grain + joints
    return min(1.0, max(0.0, weight))


@inlined
def compute_albedo(material: Any, u: float, v: float, footprint: float) -> tuple[float, float, float]:
    """Return the albedo at (u, v): the pattern, under rectangular and elliptical decals of several sizes."""
    weight = _compute_pattern_weight(material, u, v, footprint)
    base_color, pattern_color = material.base_color, material.pattern_color
    red = base_color[0] + weight * (pattern_color[0] - base_color[0])
    green = base_color[1] + weight * (pattern_color[1] - base_color[1])
    blue = base_color[2] + weight * (pattern_color[2] - base_color[2])
    frequency = 0.7 * material.frequency
    for scale_index in range(DECAL_SCALE_COUNT if material.decal_probability > 0 else 0):
        grid_u, grid_v = u * frequency + 0.37 * scale_index, v * frequency * material.stretch + 0.61 * scale_index
        x, y = math.floor(grid_u), math.floor(grid_v)
        if _hash_lattice(x + 31 * scale_index, y) < material.decal_probability and footprint * frequency < 0.6:
            decal_u = (grid_u - x - 0.5) / (0.04 + 0.5 * _hash_lattice(x, y + 101))
            decal_v = (grid_v - y - 0.5) / (0.04 + 0.5 * _hash_lattice(x, y + 211))
            is_ellipse = _hash_lattice(x, y + 307) < 0.3
            if (decal_u * decal_u + decal_v * decal_v if is_ellipse else max(abs(decal_u), abs(decal_v))) < 1:
                brightness, opacity = _hash_lattice(x, y + 401) ** 2, 0.3 + 0.7 * _hash_lattice(x, y + 503)
                red += opacity * (brightness * (0.7 + 0.5 * _hash_lattice(x, y + 601)) - red)
                green += opacity * (brightness * (0.7 + 0.3 * _hash_lattice(x, y + 701)) - green)
                blue += opacity * (brightness * (0.5 + 0.6 * _hash_lattice(x, y + 809)) - blue)
        frequency *= 2.3
    return red, green, blue


@inlined
def compute_sun_transmittance(u: float, v: float) -> float:
    """Return the transmittance of a grid of window panes for the sun ray through floor point (u, v)."""
    if _hash_lattice(math.floor(u / 1.2), math.floor(v / 1.2)) > 0.3:
        return 0.0
    mullion_distance = min(abs(u / 0.4 - math.floor(u / 0.4 + 0.5)), abs(v / 0.6 - math.floor(v / 0.6 + 0.5)))
    return min(1.0, max(0.0, 20 * mullion_distance - 1))


@inlined
def compute_ambient_variation(x: float, y: float, z: float) -> float:
    """Return a smooth, zero-mean variation of the ambient light at a world point."""
    return _compute_value_noise(0.7 * (x + 0.6 * z), 0.7 * (y - 0.8 * z), 0.3)
