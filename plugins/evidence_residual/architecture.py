"""state = evidence + gate * bounded residual."""

from typing import Any, ClassVar

import attrs
import torch
from attrs.validators import ge, gt, le
from jaxtyping import Float
from torch import Tensor

from core.extension import Architecture
from core.geometry import project, resize_to_area
from core.networks import (
    VIEWPOINT_CHANNELS,
    FeaturePyramid,
    NetworkConfig,
    Refiner,
    compute_viewpoint_features,
    lift_features,
)
from core.plugin import hookimpl
from core.records import COLOR_MARGIN, StateEvidence, Views, Volume, bound_residual, compute_gate
from core.states import DENSITY_SHARPNESS, DenseState
from plugins.evidence_residual.voxel_evidence import STATISTIC_COUNT, EvidenceConfig, compute_voxel_evidence

# The upper bound lets the residual, at the minimum gate, empty a voxel of confidence 1.
BASE_DENSITY_RANGE = (-1.0, 0.35)


@attrs.frozen(kw_only=True)
class EvidenceResidualConfig(NetworkConfig):
    """The network, the evidence, and the limits on completion."""

    evidence: EvidenceConfig = EvidenceConfig()
    # The gate where confidence is 1. It rises to 1 where confidence is 0.
    gate_floor: float = attrs.field(default=0.25, validator=[ge(0), le(1)])
    residual_bound: float = attrs.field(default=4.0, validator=gt(0))


def compute_base_density_logits(confidence: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Map `confidence` to a bounded logit. A confidence of 1/8 gives an opacity of 0.5."""
    return ((2 * confidence.logit(1e-4) + 4) / DENSITY_SHARPNESS).clamp(*BASE_DENSITY_RANGE)


class EvidenceResidual(Architecture):
    """Parameter-free cross-view evidence, plus a bounded and gated learned completion."""

    name = "evidence_residual"
    Config = EvidenceResidualConfig
    capturable = True
    presets: ClassVar[dict[str, Any]] = {
        "*": {"losses": {"residual_penalty": {}}},
        "smoke": {
            "options": {
                "image_channels": 4,
                "state_channels": 8,
                "blocks": 2,
                "image_pixels": 768,
                "evidence": {"sweep_pixels": 768, "sweep_depths": 24},
            }
        },
        "main": {
            "options": {
                "image_channels": 48,
                "state_channels": 48,
                "image_pixels": 128 * 160,
                "evidence": {"sweep_pixels": 64 * 80, "sweep_depths": 64},
            }
        },
    }

    def __init__(self, config: EvidenceResidualConfig | None = None) -> None:
        super().__init__(config)
        self.pyramid = FeaturePyramid(self.config.image_channels)
        inputs = 2 * self.config.image_channels + VIEWPOINT_CHANNELS + STATISTIC_COUNT + 6
        self.refiner = Refiner(inputs, self.config.state_channels, self.config.blocks)

    def forward(self, context: Views, volume: Volume) -> DenseState:
        """Compute the parameter-free evidence, then add the learned residuals."""
        views = resize_to_area(Views(context.images, volume.localize(context.cameras)), self.config.image_pixels)
        projection = project(views.cameras, volume.voxel_centres())
        voxel_evidence = compute_voxel_evidence(views, volume, projection, self.config.evidence)
        unknown, base_density = (
            1 - voxel_evidence.confidence,
            compute_base_density_logits(voxel_evidence.confidence),
        )

        inputs = [
            lift_features(self.pyramid(views.images), projection),
            compute_viewpoint_features(views, volume, projection),
            4 * voxel_evidence.statistics - 1,
            2 * voxel_evidence.color - 1,
            torch.stack([voxel_evidence.confidence, unknown, base_density], 1),
        ]
        bound, floor = self.config.residual_bound, self.config.gate_floor
        density, color = self.refiner(torch.cat(inputs, 1), volume.shape)

        def reshape_to_grid(values: Float[Tensor, "*batch voxel"]) -> Float[Tensor, "*batch x y z"]:
            return values.unflatten(-1, volume.shape)

        evidence = StateEvidence(
            confidence=reshape_to_grid(voxel_evidence.confidence),
            unknown_probability=reshape_to_grid(unknown),
            provenance=reshape_to_grid(voxel_evidence.provenance),
            base_density_logits=reshape_to_grid(base_density),
            base_color=reshape_to_grid(voxel_evidence.color.clamp(COLOR_MARGIN, 1 - COLOR_MARGIN)),
            density_residual=bound_residual(density, bound),
            color_logit_residual=bound_residual(color, bound),
            gate=reshape_to_grid(compute_gate(voxel_evidence.confidence, floor)),
        )
        return DenseState.from_evidence(volume, evidence)


@hookimpl
def scene_state_architectures() -> list[type[Architecture]]:
    """Register the architecture."""
    return [EvidenceResidual]
