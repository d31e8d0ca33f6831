"""Random lights and environments: outdoors, indoors, and before a uniform background."""

import math

import numpy as np

from plugins.datasets.rooms.cameras import sample_log_uniform
from plugins.datasets.scenes.assets.textures import VARIANT_COUNT, load_texture
from plugins.datasets.scenes.rendering.lighting import ENVIRONMENT, Illumination
from plugins.datasets.scenes.sampling import compute_directions

WARM_TO_COOL = np.array([1, 0, -1.2])
FILL_LIGHT_COUNT = 3


def _create_illumination(
    random: np.random.Generator, center: np.ndarray, radius: float, key_color: np.ndarray, fill_color: np.ndarray
) -> Illumination:
    """Create a key light, and divide `fill_color` between fill lights and a uniform ambient term."""
    azimuths = random.uniform(0, math.tau) + np.arange(FILL_LIGHT_COUNT) * math.tau / FILL_LIGHT_COUNT
    fill_directions = compute_directions(azimuths, random.uniform(0.35, 1.25, FILL_LIGHT_COUNT))
    lights = [(compute_directions(random.uniform(0, math.tau), random.uniform(0.3, 1.25)), key_color)]
    lights += [(direction, fill_color * random.uniform(0.15, 0.55)) for direction in fill_directions]
    environment = np.zeros(1, ENVIRONMENT)
    environment["ambient_color"] = fill_color * sample_log_uniform(random, 0.07, 0.35)
    environment["ambient_gradient"] = 0.6 * compute_directions(
        random.uniform(0, math.tau), random.uniform(0.3, 1.3)
    )
    environment["cloud_texture"] = load_texture("noise", int(random.integers(VARIANT_COUNT)))
    environment["cloud_frequency"], environment["lamp_range"] = sample_log_uniform(random, 0.03, 0.15), 1
    return Illumination(lights, environment, center, radius, 256, 112)


def sample_daylight(random: np.random.Generator, center: np.ndarray, radius: float) -> Illumination:
    """Sample a clear, cloudy or overexposed sky. Shadows are sharpest within `radius` meters of `center`."""
    is_sunny, cast = random.random() < 0.55, np.exp(random.normal(0, 0.08) * WARM_TO_COOL)
    sun = sample_log_uniform(random, *((1, 4) if is_sunny else (0.05, 0.5))) * np.exp(0.1 * WARM_TO_COOL)
    skylight = cast * np.exp(-random.uniform(0, 0.25 if is_sunny else 0.08) * WARM_TO_COOL)
    illumination = _create_illumination(random, center, radius, cast * sun, skylight)
    environment, brightness = illumination.environment, cast * sample_log_uniform(random, 0.6, 2.5)
    environment["horizon_color"] = brightness * np.array([0.7, 0.85, 1]) ** random.uniform(0.3, 1.6)
    environment["zenith_color"] = 0.8 * brightness * np.array([0.25, 0.48, 1]) ** random.uniform(0.6, 1.3)
    environment["cloud_color"] = brightness * random.uniform(0.8, 1.5)
    environment["cloud_bias"] = random.uniform(*((-1.2, 0.5) if is_sunny else (0.5, 2)))
    environment["cloud_contrast"] = random.uniform(0.1, 0.7)
    environment["haze_density"] = sample_log_uniform(random, 2e-5, 6e-4)
    return illumination if is_sunny else illumination._replace(key_shadow_size=96)


def sample_indoor_light(
    random: np.random.Generator, center: np.ndarray, radius: float, lamp_position: np.ndarray
) -> Illumination:
    """Sample soft light with a lamp at `lamp_position`, and an environment of bright panels to reflect."""
    key_color, fill_color, lamp_color = np.exp(random.normal(0.05, 0.1, (3, 1)) * WARM_TO_COOL)
    illumination = _create_illumination(
        random, center, radius, key_color * sample_log_uniform(random, 0.15, 2), fill_color
    )
    environment = illumination.environment
    environment["horizon_color"] = environment["zenith_color"] = 0.3 * fill_color
    environment["cloud_texture"] = load_texture("marks", int(random.integers(VARIANT_COUNT)))
    environment["cloud_color"], environment["cloud_contrast"], environment["cloud_frequency"] = (
        4 * key_color,
        0.6,
        0.3,
    )
    environment["lamp_position"], environment["lamp_range"] = lamp_position, radius * random.uniform(0.2, 0.6)
    environment["lamp_color"] = lamp_color * sample_log_uniform(random, 0.4, 4)
    return illumination._replace(key_shadow_size=int(sample_log_uniform(random, 80, 256)))


def sample_studio_light(random: np.random.Generator, center: np.ndarray, radius: float) -> Illumination:
    """Sample indoor light before a black or white background without texture."""
    lamp_position = center + radius * compute_directions(random.uniform(0, math.tau), random.uniform(0.3, 1.2))
    illumination = sample_indoor_light(random, center, radius, lamp_position)
    environment = illumination.environment
    background = 1e-3 * random.random() ** 2 if random.random() < 0.75 else sample_log_uniform(random, 6, 12)
    environment["horizon_color"], environment["zenith_color"], environment["cloud_contrast"] = (
        background,
        background,
        0,
    )
    return illumination
