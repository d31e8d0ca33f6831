"""Trains a head that predicts reprojection confidence before generation."""

from typing import Any

import attrs
import torch
from attrs.validators import ge
from jaxtyping import Float
from torch import Tensor

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.networks import PixelHead
from core.plugin import hookimpl
from core.precision import full_precision
from core.records import Cameras, Record
from core.retrieval import (
    ReprojectionConfig,
    build_correspondences,
    compute_baselines,
    compute_bilinear_taps,
    flow_record,
    get_record_cameras,
    get_typical_depth,
    reprojection_confidence,
    warp_context_frame,
)

# The baseline-to-depth ratio that shifts a Wan latent by about one pixel. It normalizes the head's input.
PARALLAX_SCALE = 0.01


@attrs.frozen(kw_only=True)
class ConfidenceConfig(LossConfig):
    """The size of the head, and the configuration of its target."""

    # The record's channels: 3 for RGB, 16 for Wan's latents.
    channels: int = attrs.field(default=3, validator=ge(1))
    hidden: int = attrs.field(default=32, validator=ge(1))
    reprojection: ReprojectionConfig = ReprojectionConfig()


class ReprojectionConfidence(Loss):
    """A head that predicts reprojection confidence from the context and the poses alone."""

    name = "reprojection_confidence"
    Config = ConfidenceConfig
    needs = frozenset({"context"})
    provides = frozenset({"predicted_confidence"})
    trains = frozenset({"head"})

    def __init__(self, config: ConfidenceConfig | None = None) -> None:
        super().__init__(config)
        self.head = PixelHead(self.config.channels, 6, self.config.hidden)

    def forward(self, record: Record) -> LossOutput:
        """Return the squared error of the predicted confidence on covered pixels."""
        reprojection, predicted = (
            reprojection_confidence(record, self.config.reprojection),
            self._predict_confidence(record),
        )
        term = masked_mean((predicted - reprojection.confidence).square(), reprojection.coverage > 0)
        return LossOutput({self.name: term}, shared={"predicted_confidence": predicted})

    def predict(
        self,
        context: Float[Tensor, "batch channel context_frame height width"],
        context_cameras: Cameras,
        cameras: Cameras,
        *,
        sigma: float = 1.0,
        **fields: Any,
    ) -> Float[Tensor, "batch frame height width"]:
        """Predict the confidence at `cameras` from the `context` latents and their `context_cameras`.

        `sigma` is the noise level in [0, 1]. `fields` may contain `context_mask` and `geometry`.
        """
        zeros = context.new_zeros(*context.shape[:2], cameras.count, cameras.height, cameras.width)
        arguments = {"context": context, "cameras": cameras, "context_cameras": context_cameras, **fields}
        return self._predict_confidence(
            flow_record(zeros, clean=zeros, noise=zeros, sigma=sigma, check_depth_units=False, **arguments)
        )

    @full_precision
    def _predict_confidence(self, record: Record) -> Float[Tensor, "batch view height width"]:
        sigma = record.flow.sigma if record.flow else record.target.new_ones(len(record.target))
        predicted: Tensor = self.head(*self._compute_head_inputs(record), sigma[:, None, None, None]).sigmoid()
        return predicted

    @torch.no_grad()
    def _compute_head_inputs(self, record: Record) -> tuple[Tensor, ...]:
        """Return the mean of the context frames warped through a plane, and maps of its reliability."""
        config = attrs.evolve(self.config.reprojection, level="frustum")
        labels = record.geometry and attrs.evolve(record.geometry, dynamic=None)
        geometry, _ = build_correspondences(attrs.evolve(record, geometry=labels), config)
        parallax = compute_baselines(*get_record_cameras(record)) / get_typical_depth(record, config)[:, None, None]
        warped_sum = torch.zeros_like(record.target, dtype=torch.float32).flatten(3)
        count, squared_sum, min_parallax = (
            torch.zeros_like(warped_sum[:, :, 0]),
            torch.zeros_like(warped_sum[:, :, 0]),
            torch.ones_like(warped_sum[:, :, 0]),
        )
        for source, frame in enumerate(record.require("context").float().unbind(1)):
            taps = compute_bilinear_taps(geometry, source)
            warped = warp_context_frame(frame, taps) * taps.visible[:, :, None]
            warped_sum, squared_sum, count = (
                warped_sum + warped,
                squared_sum + warped.square().mean(2),
                count + taps.visible,
            )
            min_parallax = torch.minimum(min_parallax, parallax[:, :, source, None].where(taps.visible, 1))
        mean = warped_sum / count.clamp_min(1)[:, :, None]
        std = (squared_sum / count.clamp_min(1) - mean.square().mean(2)).clamp_min(0).sqrt()
        mean, *maps = (
            values.unflatten(-1, record.mask.shape[-2:])
            for values in (mean, std, count.log1p(), count.sign(), (min_parallax / PARALLAX_SCALE).log1p())
        )
        # A small misalignment causes the largest error at edges.
        edges = sum(mean.diff(dim=axis, prepend=mean.narrow(axis, 0, 1)).abs() for axis in (-2, -1))
        return mean, *maps, torch.as_tensor(edges).mean(2)


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ReprojectionConfidence]
