"""Standard 3D Gaussians in world coordinates, as splat viewers read them."""

import attrs
from jaxtyping import Float, Float64
from torch import Tensor

from core.records.base import TensorRecord

# The value of the degree-0 real spherical harmonic.
SH_DEGREE_0 = 0.28209479177387814


@attrs.frozen(eq=False)
class Splats(TensorRecord):
    """Gaussians in the frame and units of the input.

    `scales` are standard deviations along the axes of the unit `quaternions` (w, x, y, z), and `opacities` are in
    [0, 1]. The color in a direction from the camera is 0.5 plus the sum of `harmonics` over the real spherical
    harmonics of 3D Gaussian splatting, whose first is `SH_DEGREE_0`. There are 1, 4, 9 or 16 coefficients.
    """

    means: Float64[Tensor, "batch splat 3"]
    scales: Float[Tensor, "batch splat 3"]
    quaternions: Float[Tensor, "batch splat 4"]
    opacities: Float[Tensor, "batch splat"]
    harmonics: Float[Tensor, "batch splat coefficient 3"]
    confidence: Float[Tensor, "batch splat"] | None = None

    def _check_values(self) -> None:
        for name in ("means", "quaternions", "harmonics"):
            self._require_range(name)
        self._require_range("scales", 0)
        for name in ("opacities", "confidence"):
            self._require_range(name, 0, 1)
