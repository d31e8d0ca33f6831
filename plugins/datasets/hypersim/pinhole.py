"""Convert Hypersim's tilt-shift cameras to exactly equivalent pinhole cameras."""

from typing import NamedTuple

import numpy as np

from core.captures import Convention, Lens, require_image_size
from plugins.datasets.hypersim.metadata import CameraParameters

CONVENTION = Convention("OpenGL")
OPENGL_TO_OPENCV = CONVENTION.read(np.eye(4))[:3, :3]


class PinholeCamera(NamedTuple):
    """Intrinsics, and the rotation from the pinhole's OpenCV axes to the stored camera's OpenGL axes.

    `lens` is valid only with poses that include `pinhole_to_stored`.
    """

    lens: Lens
    pinhole_to_stored: np.ndarray


def compute_pixel_to_uv(height: int, width: int) -> np.ndarray:
    """Return the matrix from a homogeneous pixel to (u, v, 1), where u and v are in [-1, 1] and v points up."""
    return np.array([[2 / width, 0, -1], [0, -2 / height, 1], [0, 0, 1]])


def factor_camera(parameters: CameraParameters) -> PinholeCamera:
    """Factor the pixel-to-ray matrix into a rotation and an inverse K, by QR decomposition."""
    height, width = parameters.height, parameters.width
    require_image_size(height, width)
    pixel_to_ray = OPENGL_TO_OPENCV @ np.reshape(parameters.uv_to_ray, (3, 3)) @ compute_pixel_to_uv(height, width)
    if not (np.isfinite(pixel_to_ray).all() and np.linalg.det(pixel_to_ray) > 0):
        raise ValueError("M_cam_from_uv must be finite and invertible, and must not mirror the image.")
    rotation, upper = np.linalg.qr(pixel_to_ray)
    signs = np.sign(upper.diagonal())
    intrinsics = np.triu(np.linalg.inv(signs[:, None] * upper))
    return PinholeCamera(Lens(intrinsics / intrinsics[2, 2], height, width), OPENGL_TO_OPENCV @ (rotation * signs))
