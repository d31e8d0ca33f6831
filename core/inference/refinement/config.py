"""The options of refinement."""

import attrs
from attrs.validators import ge, gt, le, optional


@attrs.frozen(kw_only=True)
class RefinementConfig:
    """The budget of refinement, and the size of its result."""

    # Refinement stops after `steps` or `seconds`, whichever comes first. With neither, the steps suit the capture.
    steps: int | None = attrs.field(default=None, validator=optional([ge(0), le(10**7)]))
    seconds: float | None = attrs.field(default=None, validator=optional(gt(0)))
    # The default grows with the surface that the views see.
    max_gaussians: int | None = attrs.field(default=None, validator=optional([ge(1024), le(2**24)]))
    harmonics_degree: int = attrs.field(default=3, validator=[ge(0), le(3)])
    seed: int = attrs.field(default=0, validator=ge(0))
