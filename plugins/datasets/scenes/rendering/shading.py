"""Deferred shading of the rasterizer's buffers, with multisample anti-aliasing."""

import math

import numpy as np

from core.kernels import inlined
from plugins.datasets.rooms.solids import Array, Vector, add_scaled, cross, dot
from plugins.datasets.scenes.rendering.geometry import to_mesh_frame
from plugins.datasets.scenes.rendering.lighting import compute_light_visibility, sample_environment
from plugins.datasets.scenes.rendering.rasterizer import compute_sample_offset
from plugins.datasets.scenes.rendering.ray_casting import intersect_plane
from plugins.datasets.scenes.rendering.texturing import sample_material
from plugins.datasets.scenes.rendering.vectors import (
    load_vector,
    multiply,
    normalize,
    scale,
    transform,
    transform_transposed,
    view_kernel,
)

# Two samples of a pixel on one instance share a shaded color if their depths and normals agree this well.
MAX_SHARED_DEPTH_DIFFERENCE, MIN_SHARED_NORMAL_COSINE = 0.03, 0.8
LOG2_REFLECTION_BLUR = -4.0


@inlined
def _to_instance_normal(instance: Array, normal: Vector) -> Vector:
    """Convert a mesh normal to a unit normal in the instance's unscaled frame."""
    size = instance.half_size
    return normalize((normal[0] * size[1] * size[2], normal[1] * size[0] * size[2], normal[2] * size[0] * size[1]))


@inlined
def _project_to_texture(vector: Vector, normal: Vector) -> tuple[float, float]:
    """Drop the component of `vector` along the dominant axis of `normal`: box mapping."""
    if abs(normal[2]) > max(abs(normal[0]), abs(normal[1])):
        return vector[0], vector[1]
    return (vector[1] if abs(normal[0]) > abs(normal[1]) else vector[0]), vector[2]


@inlined
def _compute_irradiance(
    lighting: Array, point: Vector, face_normal: Vector, normal: Vector, reflected: Vector, shininess: float
) -> tuple[Vector, Vector]:
    """Return the diffuse irradiance and the specular highlight at `point`."""
    environment = lighting.environment[0]
    diffuse, highlight = (
        scale(environment.ambient_color, 1 + dot(environment.ambient_gradient, normal)),
        (0.0, 0.0, 0.0),
    )
    for index in range(len(lighting.lights)):
        light = lighting.lights[index]
        cosine = dot(normal, light.direction)
        if cosine <= 0:
            continue
        visibility = compute_light_visibility(
            light, lighting.shadow_maps, lighting.shadow_inverse_depths, point, face_normal
        )
        diffuse = add_scaled(diffuse, cosine * visibility, light.color)
        # A rational approximation of the Phong lobe cos ** shininess.
        lobe = 1 / (1 + 0.5 * shininess * (1 - dot(reflected, light.direction)))
        highlight = add_scaled(highlight, lobe * lobe * visibility * min(1.0, 4 * cosine), light.color)
    to_lamp = add_scaled(environment.lamp_position, -1.0, point)
    falloff = 1 / (1 + dot(to_lamp, to_lamp) / environment.lamp_range**2)
    cosine = max(0.0, 0.2 + 0.8 * dot(normal, normalize(to_lamp)))
    return add_scaled(diffuse, falloff * cosine, environment.lamp_color), highlight


@inlined
def _shade_surface(
    scene: Array, primitive_id: int, origin: Vector, direction: Vector, distance: float, pixel_angle: float
) -> tuple[Vector, Vector]:
    """Return the radiance and the world face normal of the triangle at `distance` along a unit `direction`."""
    geometry, materials, textures, lighting = scene
    instance, triangle = geometry.instances[primitive_id >> 32], np.uint32(primitive_id)
    material, vertices, first_vertex = (
        materials[instance.material],
        geometry.vertices,
        geometry.mesh_offsets[instance.mesh, 0],
    )
    i = np.uint64(first_vertex + geometry.triangles[triangle, 0])
    j = np.uint64(first_vertex + geometry.triangles[triangle, 1])
    k = np.uint64(first_vertex + geometry.triangles[triangle, 2])
    a, b, c = load_vector(vertices, i, 0), load_vector(vertices, j, 0), load_vector(vertices, k, 0)
    point = add_scaled(origin, distance, direction)
    mesh_point = to_mesh_frame(instance, add_scaled(point, -1.0, instance.center))
    mesh_normal = cross(add_scaled(b, -1.0, a), add_scaled(c, -1.0, a))
    _, weight_b, weight_c = intersect_plane(a, b, c, mesh_point, mesh_normal)
    weight_a = 1 - weight_b - weight_c
    normal = add_scaled(scale(load_vector(vertices, i, 3), weight_a), weight_b, load_vector(vertices, j, 3))
    normal = _to_instance_normal(instance, add_scaled(normal, weight_c, load_vector(vertices, k, 3)))
    face_normal, local_direction = (
        _to_instance_normal(instance, mesh_normal),
        transform_transposed(instance.rotation, direction),
    )
    cosine = dot(face_normal, local_direction)
    face_normal, cosine = scale(face_normal, -math.copysign(1.0, cosine)), abs(cosine)
    normal = scale(normal, math.copysign(1.0, dot(normal, face_normal)))

    u, v = _project_to_texture(multiply(mesh_point, instance.half_size), normal)
    footprint = distance * pixel_angle
    major_u, major_v = _project_to_texture(add_scaled(local_direction, cosine, face_normal), normal)
    stretch = footprint / (cosine + 0.01)
    u, v = u + 7.3 * instance.center[0] + 3.1 * instance.center[2], v + 5.9 * instance.center[1]
    color, bump = sample_material(textures, material, u, v, stretch * major_u, stretch * major_v, footprint)
    brightness = instance.brightness * dot(
        (weight_a, weight_b, weight_c), (vertices[i, 6], vertices[j, 6], vertices[k, 6])
    )
    color = (min(max(color[0], 0.04), 1.0), min(max(color[1], 0.04), 1.0), min(max(color[2], 0.04), 1.0))
    albedo = scale(multiply(color, color), brightness * brightness)

    normal = transform(instance.rotation, normalize(add_scaled(normal, 1.0, bump)))
    face_normal = transform(instance.rotation, face_normal)
    reflected = add_scaled(direction, -2 * dot(direction, normal), normal)
    diffuse, highlight = _compute_irradiance(lighting, point, face_normal, normal, reflected, material.shininess)
    radiance = add_scaled(
        add_scaled(multiply(albedo, diffuse), material.emission, albedo), material.specular, highlight
    )
    environment = lighting.environment[0]
    if material.reflectance > 0:
        fresnel = material.reflectance * (1 + 4 * (1 - cosine) ** 4)
        radiance = add_scaled(
            radiance, fresnel, sample_environment(environment, textures, reflected, LOG2_REFLECTION_BLUR)
        )
    transmittance = 1 / (1 + environment.haze_density * distance)
    return add_scaled(scale(radiance, transmittance), 1 - transmittance, environment.horizon_color), face_normal


@inlined
def _get_corner_normal(geometry: Array, primitive_id: int) -> Vector:
    first_vertex = geometry.mesh_offsets[geometry.instances[primitive_id >> 32].mesh, 0]
    return load_vector(geometry.vertices, first_vertex + geometry.triangles[np.uint32(primitive_id), 0], 3)


@inlined
def _can_share_color(geometry: Array, first_id: int, second_id: int, inverse_depth_ratio: float) -> bool:
    if first_id == second_id:
        return True
    if first_id >> 32 != second_id >> 32 or abs(inverse_depth_ratio - 1) > MAX_SHARED_DEPTH_DIFFERENCE:
        return False
    cosine = dot(_get_corner_normal(geometry, first_id), _get_corner_normal(geometry, second_id))
    return cosine > MIN_SHARED_NORMAL_COSINE


@view_kernel
def shade(
    scene: Array,
    position: Array,
    pixel_to_direction: Array,
    inverse_depths: Array,
    primitive_ids: Array,
    scratch: Array,
    radiance: Array,
    normals: Array,
) -> None:
    """Fill `radiance` with each pixel's mean over its samples, and `normals` with the face normal at its center.

    `scene` is (geometry, materials, textures, lighting). `primitive_ids` is -1 where a sample sees the environment.
    `scratch` is an int64 array of shape (2, samples per pixel).
    """
    geometry, _, textures, lighting = scene
    _, height, width = radiance.shape
    sample_count = len(inverse_depths) // height
    origin = (position[0], position[1], position[2])
    pixel_step = transform(pixel_to_direction, (1.0, 0.0, 0.0))
    pixel_size = math.sqrt(dot(pixel_step, pixel_step))
    log2_pixel_size = math.log2(pixel_size)
    # The buffer rows of a pixel's distinct surfaces, with the center first, and the sample count of each.
    rows, counts = scratch[0], scratch[1]
    for y in range(height):
        center_row = y * sample_count + sample_count // 2
        for x in range(width):
            rows[0], counts[0], surface_count = center_row, 0, 1
            for row in range(y * sample_count, (y + 1) * sample_count):
                surface = 0
                while surface < surface_count and not _can_share_color(
                    geometry,
                    primitive_ids[row, x],
                    primitive_ids[rows[surface], x],
                    inverse_depths[row, x] / inverse_depths[rows[surface], x],
                ):
                    surface += 1
                if surface == surface_count:
                    rows[surface], counts[surface] = row, 0
                    surface_count += 1
                counts[surface] += 1

            total = (0.0, 0.0, 0.0)
            for surface in range(surface_count):
                row = rows[surface]
                offset = compute_sample_offset(row, sample_count) if surface else 0.0
                ray = transform(pixel_to_direction, (x + 0.5 + offset, (row + 0.5) / sample_count, 1.0))
                length = math.sqrt(dot(ray, ray))
                direction, normal = scale(ray, 1 / length), (0.0, 0.0, 0.0)
                if primitive_ids[row, x] < 0:
                    color = sample_environment(lighting.environment[0], textures, direction, log2_pixel_size + 1)
                else:
                    distance = length / inverse_depths[row, x]
                    color, normal = _shade_surface(
                        scene, primitive_ids[row, x], origin, direction, distance, pixel_size / length
                    )
                total = add_scaled(total, counts[surface] / sample_count, color)
                if surface == 0:
                    normals[0, y, x], normals[1, y, x], normals[2, y, x] = normal
            radiance[0, y, x], radiance[1, y, x], radiance[2, y, x] = total
