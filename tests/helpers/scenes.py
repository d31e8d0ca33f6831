"""Builders of procedural scenes with known geometry and lighting."""

import numpy as np

from plugins.datasets.scenes import Scene
from plugins.datasets.scenes.assets.materials import MATERIAL
from plugins.datasets.scenes.builder import SceneBuilder
from plugins.datasets.scenes.rendering.lighting import ENVIRONMENT, Illumination, render_shadow_maps


def make_scene(*instances, light_direction=(0, 0, 1.0), light=0.0, ambient=1.0, materials=None):
    """Build a scene of (mesh, center, half_size[, rotation]) with one white matte material and a black sky."""
    builder = SceneBuilder(np.random.default_rng(0))
    for mesh, *placement in instances:
        builder.add_instances(mesh, 0, *placement)
    geometry = builder.build_geometry(np.empty((0, 3)), 0)
    if materials is None:
        materials = np.zeros(1, MATERIAL)
        materials["color"] = 1
    environment = np.zeros(1, ENVIRONMENT)
    environment["ambient_color"], environment["lamp_range"], environment["cloud_frequency"] = ambient, 1, 1
    lights = [(np.array(light_direction), np.full(3, light))]
    illumination = Illumination(lights, environment, np.zeros(3), 5.0, 256, 64)
    return Scene(geometry, materials, render_shadow_maps(geometry, illumination))
