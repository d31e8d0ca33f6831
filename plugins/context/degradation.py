"""Method E: context dropout and context noise."""

import attrs
import numpy as np
import torch
from attrs.validators import ge, le
from jaxtyping import Bool, Float
from torch import Tensor

from core.extension import ContextTransform
from core.plugin import hookimpl

Context = Float[Tensor, "batch view channel height width"]
Mask = Bool[Tensor, "batch view height width"]


@attrs.frozen(kw_only=True)
class DropoutConfig:
    """The probabilities of dropping each frame and each token."""

    frames: float = attrs.field(default=0.2, validator=[ge(0), le(1)])
    tokens: float = attrs.field(default=0.0, validator=[ge(0), le(1)])
    # A context with fewer frames than this keeps them all.
    from_frames: int = attrs.field(default=2, validator=ge(2))
    # The side length of a token, in context pixels.
    patch: int = attrs.field(default=2, validator=ge(1))


class ContextDropout(ContextTransform):
    """Zeroes random context frames and tokens, and masks them. One frame is always kept."""

    name = "context_dropout"
    Config = DropoutConfig

    def __call__(self, context: Context, mask: Mask, random: np.random.Generator) -> tuple[Context, Mask]:
        """Draw an independent dropout mask for each sample."""
        (batch_size, view_count, height, width), patch = mask.shape, self.config.patch
        uniform = random.random((batch_size, view_count, 1, 1))
        frame_mask = (uniform >= self.config.frames) | (uniform == uniform.max(1, keepdims=True, initial=0))
        frame_mask |= view_count < self.config.from_frames
        token_mask = (
            random.random((batch_size, view_count, -(-height // patch), -(-width // patch))) >= self.config.tokens
        )
        keep_mask = (frame_mask & token_mask).repeat(patch, 2).repeat(patch, 3)[..., :height, :width]
        mask = mask & torch.from_numpy(keep_mask).to(mask.device)
        return context * mask[:, :, None], mask


@attrs.frozen(kw_only=True)
class NoiseConfig:
    """Gaussian noise with the standard deviation `deviation`, added to the fraction `frames` of the frames."""

    deviation: float = attrs.field(default=0.02, validator=ge(0))
    frames: float = attrs.field(default=1.0, validator=[ge(0), le(1)])
    # If `deviation` exceeds this, the noisy frames are masked.
    masked_above: float = attrs.field(default=1.0, validator=ge(0))


class ContextNoise(ContextTransform):
    """Adds Gaussian noise to the unmasked context."""

    name = "context_noise"
    Config = NoiseConfig

    def __call__(self, context: Context, mask: Mask, random: np.random.Generator) -> tuple[Context, Mask]:
        """Masked pixels are unchanged."""
        noisy_frame_mask = torch.from_numpy(random.random((*mask.shape[:2], 1, 1)) < self.config.frames).to(
            mask.device
        )
        noise = torch.from_numpy(random.standard_normal(context.shape, np.float32)).to(context)
        noisy = context + self.config.deviation * noise * (noisy_frame_mask & mask)[:, :, None]
        return noisy, mask & ~noisy_frame_mask if self.config.deviation > self.config.masked_above else mask


@hookimpl
def scene_state_transforms() -> list[type[ContextTransform]]:
    """Register both transforms."""
    return [ContextDropout, ContextNoise]
