"""Directional lights with shadow maps, and the environment at infinity."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.kernels import inlined
from plugins.datasets.rooms.cameras import look_at
from plugins.datasets.rooms.solids import Array, Vector, add_scaled, dot
from plugins.datasets.scenes.rendering.geometry import Geometry
from plugins.datasets.scenes.rendering.rasterizer import rasterize
from plugins.datasets.scenes.rendering.texturing import sample_texture
from plugins.datasets.scenes.rendering.vectors import scale, transform

# A shadow map is a pinhole view from this many times its half-width, which is nearly orthographic.
LIGHT_DISTANCE_FACTOR = 40
# The key light's second shadow map is this many times wider than its first.
CASCADE_FACTOR = 5

SHADOW_MAP = np.dtype(
    [("position", "f8", 3), ("projection", "f8", (3, 3)), ("texel_size", "f8"), ("size", "i8"), ("offset", "i8")]
)
# `direction` points at the light. Its shadow maps are consecutive, with the narrowest first.
LIGHT = np.dtype([("direction", "f8", 3), ("color", "f8", 3), ("first_map", "i8"), ("map_count", "i8")])
# All colors are linear radiance.
ENVIRONMENT = np.dtype(
    [
        ("ambient_color", "f8", 3),
        ("ambient_gradient", "f8", 3),  # the ambient term is scaled by 1 + dot(ambient_gradient, normal)
        ("horizon_color", "f8", 3),
        ("zenith_color", "f8", 3),
        ("cloud_color", "f8", 3),
        ("cloud_bias", "f8"),  # the cloud opacity is cloud_bias + cloud_contrast * texel
        ("cloud_contrast", "f8"),
        ("cloud_frequency", "f8"),
        ("cloud_texture", "i8"),
        ("haze_density", "f8"),  # per meter
        ("lamp_position", "f8", 3),  # of a point light without shadows
        ("lamp_color", "f8", 3),
        ("lamp_range", "f8"),  # the distance in meters at which its irradiance halves
    ]
)


class Lighting(NamedTuple):
    """`LIGHT`s, their `SHADOW_MAP`s with the concatenated inverse depths, and one `ENVIRONMENT`."""

    lights: np.ndarray
    shadow_maps: np.ndarray
    shadow_inverse_depths: np.ndarray
    environment: np.ndarray


class Illumination(NamedTuple):
    """Directional lights as (direction, color), with the key light first, and the region that has shadows."""

    lights: Sequence[tuple[np.ndarray, np.ndarray]]
    environment: np.ndarray
    focus_center: np.ndarray
    focus_radius: float
    key_shadow_size: int
    fill_shadow_size: int


def render_shadow_maps(geometry: Geometry, illumination: Illumination) -> Lighting:
    """Render the shadow maps of all lights. The fill lights' coarse maps approximate ambient occlusion."""
    directions, colors = (np.array(column) for column in zip(*illumination.lights, strict=True))
    lights, shadow_maps = np.zeros(len(directions), LIGHT), np.zeros(len(directions) + 1, SHADOW_MAP)
    lights["direction"], lights["color"], lights["map_count"] = directions, colors, 1
    lights["map_count"][0], lights["first_map"][1:] = 2, np.arange(2, len(shadow_maps))
    sizes, radii = (
        np.full(len(shadow_maps), illumination.fill_shadow_size),
        np.full(len(shadow_maps), illumination.focus_radius),
    )
    sizes[:2], radii[1] = illumination.key_shadow_size, CASCADE_FACTOR * illumination.focus_radius
    positions = (
        illumination.focus_center + LIGHT_DISTANCE_FACTOR * radii[:, None] * directions[[0, *range(len(lights))]]
    )
    poses = look_at(positions, illumination.focus_center, np.array([0.8, 0.6, 0.01]))
    intrinsics = np.array([[LIGHT_DISTANCE_FACTOR, 0, 1], [0, LIGHT_DISTANCE_FACTOR, 1], [0, 0, 1.0]])
    shadow_maps["projection"] = intrinsics @ poses[:, :3, :3].transpose(0, 2, 1)
    shadow_maps["projection"][:, :2] *= sizes[:, None, None] / 2
    shadow_maps["position"], shadow_maps["texel_size"], shadow_maps["size"] = positions, 2 * radii / sizes, sizes
    shadow_maps["offset"] = np.cumsum(sizes**2) - sizes**2
    casters = geometry._replace(instances=geometry.instances[geometry.instances["is_backdrop"] == 0])
    views = zip(positions, shadow_maps["projection"].copy(), sizes.tolist(), strict=True)
    inverse_depths = np.concatenate(
        [rasterize(casters, position, projection, size, size, 1)[0].ravel() for position, projection, size in views]
    )
    return Lighting(lights, shadow_maps, inverse_depths, illumination.environment)


@inlined
def _compute_spline_weights(fraction: float) -> Vector:
    return 0.5 * (1 - fraction) ** 2, 0.5 + fraction * (1 - fraction), 0.5 * fraction**2


@inlined
def compute_light_visibility(
    light: Array, shadow_maps: Array, inverse_depths: Array, point: Vector, normal: Vector
) -> float:
    """Return the unshadowed fraction of `light` at `point`, by 3 x 3 percentage-closer filtering."""
    last_map = light.first_map + light.map_count - 1
    for index in range(light.first_map, last_map + 1):
        shadow_map = shadow_maps[index]
        offset = add_scaled(add_scaled(point, 1.2 * shadow_map.texel_size, normal), -1.0, shadow_map.position)
        x, y, w = transform(shadow_map.projection, offset)
        x, y, size = x / w, y / w, shadow_map.size
        border_distance = min(x, y, size - x, size - y) - 1.5
        if not (border_distance > 0 and w > 0):
            continue
        column, row = int(x), int(y)
        x_weights, y_weights = _compute_spline_weights(x - column), _compute_spline_weights(y - row)
        threshold, occlusion = np.float32(1 / (w - 1.2 * shadow_map.texel_size)), 0.0
        for tap_row in range(3):
            start = np.uint64(shadow_map.offset + (row + tap_row - 1) * size + column - 1)
            taps = (
                inverse_depths[start] > threshold,
                inverse_depths[start + np.uint64(1)] > threshold,
                inverse_depths[start + np.uint64(2)] > threshold,
            )
            occlusion += y_weights[tap_row] * dot(x_weights, taps)
        return 1 - occlusion * (min(1.0, 8 * border_distance / size) if index == last_map else 1.0)
    return 1.0


@inlined
def sample_environment(environment: Array, textures: Array, direction: Vector, log2_footprint: float) -> Vector:
    """Return the radiance from infinity along a unit `direction`, blurred over 2 ** `log2_footprint` radians."""
    height = abs(direction[2])
    blend = 1.3 * height / (height + 0.3)
    color = add_scaled(scale(environment.horizon_color, 1 - blend), blend, environment.zenith_color)
    frequency = environment.cloud_frequency / (height + 0.25)
    u, v = direction[0] * frequency, direction[1] * frequency
    texel = sample_texture(textures, environment.cloud_texture, u, v, log2_footprint + math.log2(frequency))
    opacity = min(1.0, max(0.0, environment.cloud_bias + environment.cloud_contrast * texel[0]))
    return add_scaled(scale(color, 1 - opacity), opacity * (1 + 0.1 * texel[1]), environment.cloud_color)
