"""Changes of color that stay within [0, 1] and can be undone."""

from jaxtyping import Float
from torch import Tensor


def shift_color_logits(color: Float[Tensor, "*shape"], shift: Float[Tensor, "*#shape"]) -> Float[Tensor, "*shape"]:
    """Return sigmoid(logit(`color`) + `shift`), exactly `color` where `shift` is zero."""
    gain = shift.exp()
    return color * gain / (1 + color * (gain - 1))
