"""Random variables and rotations that the generators share."""

import colorsys
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike


def sample_weighted[Key](random: np.random.Generator, weights: Mapping[Key, float]) -> Key:
    """Sample a key of `weights` with probability proportional to its value."""
    cumulative = np.cumsum(list(weights.values()))
    return list(weights)[cumulative.searchsorted(random.random() * cumulative[-1], side="right")]


def sample_color(random: np.random.Generator, saturation: float = 0.8, min_value: float = 0.15) -> np.ndarray:
    """Sample a gamma-encoded RGB color. As in photographs, low saturations and warm hues are the most frequent."""
    is_warm = random.random() < 0.6
    hue = random.normal(0.08, 0.035) % 1 if is_warm else random.random()
    saturation *= random.random() ** (1.2 if is_warm else 2.5)
    return np.array(colorsys.hsv_to_rgb(hue, saturation, random.uniform(min_value, 0.95)))


def sample_annulus(
    random: np.random.Generator, count: int | np.integer, min_radius: float, max_radius: float
) -> np.ndarray:
    """Sample `count` points on the plane z = 0 with a uniform azimuth and a log-uniform radius."""
    radii = min_radius * (max_radius / min_radius) ** random.random((count, 1))
    return radii * compute_directions(random.uniform(0, math.tau, count), 0)


def compute_directions(azimuth: ArrayLike, elevation: ArrayLike) -> np.ndarray:
    """Return unit vectors from angles in radians: `azimuth` from +x towards +y, `elevation` towards +z."""
    horizontal = np.cos(elevation)
    directions = np.empty((*np.broadcast(azimuth, elevation).shape, 3))
    directions[..., 0], directions[..., 1] = np.cos(azimuth) * horizontal, np.sin(azimuth) * horizontal
    directions[..., 2] = np.sin(elevation)
    return directions


def compute_axis_rotations(axis: int, angle: ArrayLike) -> np.ndarray:
    """Return the matrices of right-handed rotations by `angle` radians about coordinate `axis`."""
    cosine, sine, first, second = np.cos(angle), np.sin(angle), (axis + 1) % 3, (axis + 2) % 3
    rotations = np.zeros((*cosine.shape, 3, 3))
    rotations[..., axis, axis] = 1
    rotations[..., first, first] = rotations[..., second, second] = cosine
    rotations[..., second, first], rotations[..., first, second] = sine, -sine
    return rotations


def sample_rotations(random: np.random.Generator, count: int | np.integer, tilt_std: float = 0) -> np.ndarray:
    """Sample `count` rotations with a uniform yaw, whose z axis leaves the vertical by `tilt_std` radians."""
    yaw, spin = compute_axis_rotations(2, random.uniform(0, math.tau, (2, count)))
    return yaw @ compute_axis_rotations(0, random.normal(0, tilt_std, count)) @ spin if tilt_std else yaw


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale the last axis to unit length. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-20)


def sample_fractal_noise(
    random: np.random.Generator, size: int, exponent: float, anisotropy: float = 1, min_frequency: float = 1
) -> np.ndarray:
    """Sample a periodic `size` x `size` field of unit variance whose amplitude falls as frequency ** -`exponent`.

    Features are `anisotropy` times longer along x. The spectrum is flat below `min_frequency` cycles per period.
    """
    frequencies = np.hypot(np.fft.fftfreq(size, 1 / size)[:, None], anisotropy * np.arange(size // 2 + 1))
    amplitudes = np.maximum(frequencies, min_frequency).astype(np.float32) ** -exponent
    amplitudes[0, 0] = 0
    coefficients = random.standard_normal((size, size + 2), np.float32).view(np.complex64)
    field = np.fft.irfft2(amplitudes * coefficients)
    return field / field.std()
