"""A ray tracer for rooms, with shadows, highlights and one reflection bounce."""

import math
from typing import Any

import numpy as np
from numba import prange

from core.kernels import inlined, kernel
from plugins.datasets.rooms.materials import compute_albedo, compute_ambient_variation, compute_sun_transmittance
from plugins.datasets.rooms.solids import (
    SHELL_SOLID_COUNT,
    Array,
    Vector,
    add_scaled,
    compute_surface_attributes,
    cross,
    dot,
    intersect_solid,
    normalize,
)

LIGHT = np.dtype([("position", "f8", 3), ("color", "f8", 3)])
# `sun` points at the sun, and its length is the sun's irradiance. The last two fields modulate the ambient term.
ENVIRONMENT = np.dtype(
    [("ambient", "f8"), ("sun", "f8", 3), ("corner_occlusion", "f8"), ("ambient_variation", "f8")]
)


@inlined
def _is_occluded(solids: Array, point: Vector, normal: Vector, light_direction: Vector, distance: float) -> bool:
    ray_origin = add_scaled(point, 1e-4, normal)
    for index in range(SHELL_SOLID_COUNT, len(solids)):
        if intersect_solid(solids[index], ray_origin, light_direction) < distance:
            return True
    return False


@inlined
def _compute_environment_irradiance(solids: Array, environment: Any, point: Vector, normal: Vector) -> float:
    """Return the ambient and solar irradiance at `point`."""
    irradiance = environment.ambient * (1 + 0.25 * normal[2] + 0.12 * normal[0])
    if environment.corner_occlusion > 0:
        for axis in range(3):
            wall_distance = min(
                point[axis], 2 * solids[(2 * axis + 2) % SHELL_SOLID_COUNT].center[axis] - point[axis]
            )
            irradiance *= 1 - environment.corner_occlusion * (1 - abs(normal[axis])) / (1 + 4 * abs(wall_distance))
        irradiance *= 1 + environment.ambient_variation * compute_ambient_variation(point[0], point[1], point[2])
    sun = (environment.sun[0], environment.sun[1], environment.sun[2])
    sun_irradiance = dot(normal, sun)
    if sun_irradiance > 0:
        floor_point = add_scaled(point, -point[2] / sun[2], sun)
        transmittance = compute_sun_transmittance(floor_point[0], floor_point[1])
        if transmittance > 0 and not _is_occluded(solids, point, normal, normalize(sun), 2.5):
            irradiance += sun_irradiance * transmittance
    return irradiance


@inlined
def _compute_lighting(
    solids: Array, lights: Array, environment: Any, point: Vector, normal: Vector, direction: Vector
) -> tuple[Vector, float]:
    """Return the diffuse irradiance and the specular highlight at `point`. Only the first light casts shadows."""
    environment_irradiance = _compute_environment_irradiance(solids, environment, point, normal)
    diffuse, highlight = (environment_irradiance, environment_irradiance, environment_irradiance), 0.0
    reflected = add_scaled(direction, -2 * dot(direction, normal), normal)
    for index in range(len(lights)):
        offset = add_scaled(lights[index].position, -1.0, point)
        distance, light_direction = math.sqrt(dot(offset, offset)), normalize(offset)
        attenuation = max(0.0, dot(normal, light_direction)) / (1 + 0.1 * distance * distance)
        if index == 0 and attenuation > 0 and _is_occluded(solids, point, normal, light_direction, distance):
            attenuation = 0.0
        diffuse = add_scaled(diffuse, attenuation, lights[index].color)
        highlight += max(0.0, dot(reflected, light_direction)) ** 16 * min(1.0, 4 * attenuation)
    return diffuse, highlight


@inlined
def _trace_ray(
    room: tuple[Any, ...], solid_indices: Array, origin: Vector, direction: Vector, pixel_angle: float
) -> tuple[Vector, float, Vector, float]:
    """Return the radiance, distance, normal and reflectance of the nearest hit among `solid_indices`."""
    solids, materials, lights, environment = room
    distance, nearest = math.inf, 0
    for index in solid_indices:
        hit_distance = intersect_solid(solids[index], origin, direction)
        if hit_distance < distance:
            distance, nearest = hit_distance, index
    point = add_scaled(origin, distance, direction)
    normal, u, v = compute_surface_attributes(solids[nearest], point)
    material, cosine = materials[solids[nearest].material], abs(dot(normal, direction))
    albedo = compute_albedo(material, u, v, distance * pixel_angle / math.sqrt(cosine + 0.02))
    diffuse, highlight = _compute_lighting(solids, lights, environment[0], point, normal, direction)
    emission, specular = material.emission, material.specular * highlight
    red, green, blue = (
        albedo[0] * (diffuse[0] + emission),
        albedo[1] * (diffuse[1] + emission),
        albedo[2] * (diffuse[2] + emission),
    )
    return (
        (red + specular, green + specular, blue + specular),
        distance,
        normal,
        material.reflectance * (1 + 3 * (1 - cosine) ** 3),
    )


@inlined
def _cull_solids_by_row(solids: Array, origin: Vector, matrix: Array, row: float, indices: Array) -> int:
    """Write to `indices` the solids whose bounding box intersects the plane of image `row`. Return their count."""
    normal = cross(matrix[:, 0], add_scaled(matrix[:, 2], row, matrix[:, 1]))
    count = 0
    for index in range(len(solids)):
        solid, extent = solids[index], 0.0
        for axis in range(3):
            extent += solid.half_size[axis] * abs(dot(solid.axes[axis], normal))
        if abs(dot(add_scaled(solid.center, -1.0, origin), normal)) <= extent:
            indices[count] = index
            count += 1
    return count


@kernel
def trace_pixels(
    solids: Array,
    materials: Array,
    lights: Array,
    environment: Array,
    positions: Array,
    pixel_to_direction: Array,
    pixel_mask: Array,
    images: Array,
    depths: Array,
    normals: Array,
) -> None:
    """Fill radiance, planar depth and world normal where `pixel_mask` is true. Cameras must be inside the room."""
    view_count, height, width = depths.shape
    for row in prange(height):
        room = solids, materials, lights, environment
        all_indices, row_indices = np.arange(len(solids)), np.arange(len(solids))
        for view in range(view_count):
            matrix, origin = pixel_to_direction[view], (positions[view, 0], positions[view, 1], positions[view, 2])
            pixel_angle = math.sqrt(dot(matrix[:, 0], matrix[:, 0]))
            count = _cull_solids_by_row(solids, origin, matrix, row + 0.5, row_indices)
            for column in range(width):
                if not pixel_mask[view, row, column]:
                    continue
                pixel = (column + 0.5, row + 0.5, 1.0)
                ray = (dot(matrix[0], pixel), dot(matrix[1], pixel), dot(matrix[2], pixel))
                direction = normalize(ray)
                color, distance, normal, reflectance = _trace_ray(
                    room, row_indices[:count], origin, direction, pixel_angle
                )
                if reflectance > 0:
                    point = add_scaled(origin, distance - 1e-4, direction)
                    reflected = add_scaled(direction, -2 * dot(direction, normal), normal)
                    # A wide footprint blurs the reflected textures, as a rough surface does.
                    color = add_scaled(
                        color, reflectance, _trace_ray(room, all_indices, point, reflected, 6 * pixel_angle)[0]
                    )
                depths[view, row, column] = distance / math.sqrt(dot(ray, ray))
                for channel in range(3):
                    images[view, channel, row, column] = color[channel]
                    normals[view, channel, row, column] = normal[channel]
