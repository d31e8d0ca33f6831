"""Filtered texture lookups and the albedo of a material."""

import math

import numpy as np

from core.kernels import inlined
from plugins.datasets.rooms.solids import Array, Vector, add_scaled
from plugins.datasets.scenes.assets.textures import (
    CHANNEL_SHIFTS,
    MIP_OFFSETS,
    TEXEL_SCALE,
    TEXEL_ZERO,
    TEXTURE_SIZE,
    TEXTURE_SIZE_LOG2,
)
from plugins.datasets.scenes.rendering.vectors import scale, transform

MAX_ANISOTROPY = 3
# The three 8-bit channels are filtered at once, as 21-bit fields of one int64, with weights that sum to 2 ** 13.
_WEIGHT_SUM, _FIELD_MASK = 1 << 13, (1 << 21) - 1
_THIRD_CHANNEL_MASK = 0xFF << CHANNEL_SHIFTS[2]


@inlined
def _load_texel(textures: Array, texture: int, index: int) -> Array:
    texel = np.int64(textures[np.uint32(texture), np.uint64(index)])
    return (texel & ~_THIRD_CHANNEL_MASK) | ((texel & _THIRD_CHANNEL_MASK) << 32)


@inlined
def _sample_bilinear(textures: Array, texture: int, u: float, v: float, level: int, weight: int) -> int:
    size, offset = TEXTURE_SIZE >> level, MIP_OFFSETS[np.uint64(level)]
    x, y = math.floor(u * (size << 8)) - 128, math.floor(v * (size << 8)) - 128
    left, right = (x >> 8) & (size - 1), ((x >> 8) + 1) & (size - 1)
    top, bottom = offset + ((y >> 8) & (size - 1)) * size, offset + (((y >> 8) + 1) & (size - 1)) * size
    bottom_weight = (weight * (y & 255)) >> 8
    top_weight = weight - bottom_weight
    top_right, bottom_right = (top_weight * (x & 255)) >> 8, (bottom_weight * (x & 255)) >> 8
    return (
        (top_weight - top_right) * _load_texel(textures, texture, top + left)
        + top_right * _load_texel(textures, texture, top + right)
        + (bottom_weight - bottom_right) * _load_texel(textures, texture, bottom + left)
        + bottom_right * _load_texel(textures, texture, bottom + right)
    )


@inlined
def sample_texture(textures: Array, texture: int, u: float, v: float, log2_footprint: float) -> Vector:
    """Return the three signed channels at (u, v), filtered trilinearly. All lengths are in texture periods."""
    # Levels blend over half of each octave, so that half of all lookups read one level.
    lod = min(max(0.0, log2_footprint + TEXTURE_SIZE_LOG2 + 0.25), float(TEXTURE_SIZE_LOG2))
    level = int(lod)
    weight = int(max(0.0, 2 * (lod - level) - 1) * _WEIGHT_SUM)
    fields = _sample_bilinear(textures, texture, u, v, level, _WEIGHT_SUM - weight)
    if weight:
        fields += _sample_bilinear(textures, texture, u, v, level + 1, weight)
    channels = (fields & _FIELD_MASK, (fields >> 21) & _FIELD_MASK, fields >> 42)
    zero = -TEXEL_ZERO / TEXEL_SCALE
    return add_scaled((zero, zero, zero), 1 / (_WEIGHT_SUM * TEXEL_SCALE), channels)


@inlined
def _sample_layer(
    textures: Array, material: Array, layer: int, u: float, v: float, log2_footprint: float
) -> Vector:
    frequency, lod = material.frequencies[layer], log2_footprint + material.log2_frequencies[layer]
    return sample_texture(textures, material.textures[min(layer, 1)], u * frequency, v * frequency, lod)


@inlined
def sample_material(
    textures: Array, material: Array, u: float, v: float, major_u: float, major_v: float, minor_length: float
) -> tuple[Vector, Vector]:
    """Return the gamma-encoded albedo and the bump vector at (u, v), averaged over a pixel's elliptical footprint.

    (`major_u`, `major_v`) is the ellipse's major axis and `minor_length` its width. All lengths are in meters.
    """
    major_length = math.sqrt(major_u * major_u + major_v * major_v)
    tap_count = int(min(max(1.0, major_length / minor_length + 0.3), MAX_ANISOTROPY))
    log2_footprint = np.log2(np.float32(max(minor_length, major_length / tap_count))) - 0.4
    pattern = grain = (0.0, 0.0, 0.0)
    for tap in range(tap_count):
        shift = (tap + 0.5) / tap_count - 0.5
        tap_u, tap_v = u + shift * major_u, v + shift * major_v
        if material.has_pattern:
            texel = _sample_layer(textures, material, 0, tap_u, tap_v, log2_footprint)
            pattern = add_scaled(pattern, 1 / tap_count, texel)
        # The detail layers are rotated, so that their periods do not align with the pattern's.
        tap_u, tap_v = 0.8 * tap_u + 0.6 * tap_v, 0.8 * tap_v - 0.6 * tap_u
        grain = add_scaled(grain, 1 / tap_count, _sample_layer(textures, material, 1, tap_u, tap_v, log2_footprint))
    stain = _sample_layer(textures, material, 2, 0.6 * u - 0.8 * v, 0.6 * v + 0.8 * u, log2_footprint + 0.5)
    color = add_scaled(material.color, 1.0, transform(material.palette, pattern))
    color = scale(color, (1 + material.grain_contrast * grain[0]) * (1 + material.stain_contrast * stain[0]))
    tint = 0.25 * material.stain_contrast * stain[1]
    return (color[0] * (1 + tint), color[1], color[2] * (1 - tint)), scale(grain, material.bump_strength)
