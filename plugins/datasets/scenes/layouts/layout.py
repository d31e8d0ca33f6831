"""What a layout generator returns."""

from typing import NamedTuple

import numpy as np

from plugins.datasets.scenes.rendering.lighting import Illumination


class Layout(NamedTuple):
    """Camera-to-world poses, lights, and the distance in meters around each camera that must be empty."""

    poses: np.ndarray
    illumination: Illumination
    camera_margin: float
