"""Combines surfel evidence and network predictions into a state, through the residual bound and the gate."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry import apply_gaussian_blur, compute_surface_normals, normalize_vectors
from core.precision import full_precision
from core.records import COLOR_MARGIN, Cameras, Volume, bound_residual, compute_gate
from core.states import EVIDENCE_UNCERTAINTY, LOG_RESIDUAL_SCALE, SurfelEvidence, SurfelState
from plugins.evidence_fine.config import EvidenceFineConfig
from plugins.evidence_fine.surfel_grids import SurfelGrid

# The channel count of each field of `SurfelPredictions`.
PREDICTION_CHANNELS = (1, 1, 1, 3, 1, 1)
# Sharpening adds back the detail that a Gaussian blur of this standard deviation, in pixels, removes.
SHARPENING_SIGMA = 0.7
# The limit on the logarithm of an uncertainty's ratio to that of the evidence state.
MAX_LOG_UNCERTAINTY = 4.0
# Below `HIGH_CONFIDENCE`, the limit `max_confident_move` rises with this slope.
HIGH_CONFIDENCE, MOVE_LIMIT_SLOPE = 0.5, 8.0


class SurfelPredictions(NamedTuple):
    """The network outputs for each surfel. `depth_change` is the logarithm of a depth ratio."""

    depth_change: Tensor
    density: Tensor
    radius: Tensor
    color: Tensor
    log_uncertainty: Tensor
    sharpening: Tensor

    @classmethod
    def from_channels(cls, maps: Float[Tensor, "image channel height width"]) -> Self:
        """Split the channels of a head."""
        return cls(*maps.split(list(PREDICTION_CHANNELS), 1))


class SurfelLayer(NamedTuple):
    """A grid of surfels and the predictions for them."""

    grid: SurfelGrid
    predictions: SurfelPredictions


def decode_uncertainty(log_uncertainty: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Convert the network's `log_uncertainty` to an expected error."""
    return EVIDENCE_UNCERTAINTY * bound_residual(log_uncertainty, MAX_LOG_UNCERTAINTY).exp()


@full_precision
def assemble_state(
    volume: Volume,
    cameras: Cameras,
    surface: SurfelLayer,
    backdrop: SurfelLayer,
    config: EvidenceFineConfig,
    normal_weight: Float[Tensor, ""] | None,
) -> SurfelState:
    """Build the state, for `cameras` in grid coordinates.

    `normal_weight` interpolates from normals that face the camera, at 0, to those of the predicted surface.
    """

    def concatenate(layers: Iterable[Float[Tensor, "image ... _ _"]]) -> Float[Tensor, "batch ... surfel"]:
        flat = [values.unflatten(0, (-1, cameras.count)).movedim(1, -3).flatten(-3) for values in layers]
        return torch.cat(flat, -1)

    grids = (surface.grid, backdrop.grid)
    surfels = SurfelGrid(*map(concatenate, zip(*grids, strict=True)))
    predictions = SurfelPredictions(*map(concatenate, zip(surface.predictions, backdrop.predictions, strict=True)))
    origin = concatenate(cameras.position.reshape(-1, 3, 1, 1).expand_as(grid.direction) for grid in grids)
    length, gate = surfels.direction.square().sum(1).sqrt(), compute_gate(surfels.confidence, config.gate_floor)
    detail = concatenate(_compute_logit_detail(grid.color) for grid in grids)
    bound = partial(bound_residual, bound=config.residual_bound)
    depth_change = predictions.depth_change[:, 0]
    if config.max_confident_move is not None:
        limit = config.max_confident_move + MOVE_LIMIT_SLOPE * (HIGH_CONFIDENCE - surfels.confidence).relu()
        depth_change = depth_change.clamp(-limit, limit)
    evidence = SurfelEvidence(
        confidence=surfels.confidence,
        unknown_probability=1 - surfels.confidence,
        provenance=surfels.provenance,
        base_density_logits=surfels.density_logits,
        base_color=surfels.color.clamp(COLOR_MARGIN, 1 - COLOR_MARGIN),
        base_position=origin + surfels.direction * surfels.depth[:, None],
        base_distance=surfels.depth * length,
        base_radius=surfels.depth * length * surfels.angular_radius,
        # Depth and sharpening are predicted as final values, so the gate only limits how far a surfel follows them.
        distance_residual=bound(depth_change / (LOG_RESIDUAL_SCALE * gate)),
        color_logit_residual=bound(predictions.color / 4 + predictions.sharpening * detail / gate[:, None]),
        density_residual=bound(2 * predictions.density[:, 0]),
        radius_residual=bound(predictions.radius[:, 0]),
        gate=gate,
    )
    sight, shape = surfels.direction / length[:, None], torch.Size([cameras.count, *surface.grid.depth.shape[1:]])
    position = evidence.compute_position(sight)
    points = position[..., : shape.numel()].unflatten(-1, shape).transpose(1, 2).flatten(0, 1)
    log_depth = surface.grid.depth.log() + surface.predictions.depth_change[:, 0]
    normal = torch.cat(
        [concatenate([compute_surface_normals(points, log_depth)]), -sight[..., shape.numel() :]], -1
    )
    return SurfelState(
        volume,
        position=position,
        sight=sight,
        normal=normal if normal_weight is None else normalize_vectors((-sight).lerp(normal, normal_weight)),
        radius=evidence.compute_radius(),
        density_logits=evidence.compute_density_logits(),
        color=evidence.compute_color(),
        uncertainty=decode_uncertainty(predictions.log_uncertainty[:, 0]),
        backdrop=position.shape[-1] - shape.numel(),
        evidence=evidence,
    )


def _compute_logit_detail(color: Float[Tensor, "*image height width"]) -> Float[Tensor, "*image height width"]:
    """Return the high-pass of `color`, scaled by the slope of the logit."""
    color = color.clamp(COLOR_MARGIN, 1 - COLOR_MARGIN)
    return (color - apply_gaussian_blur(color, SHARPENING_SIGMA)) / (color * (1 - color) + 0.02)
