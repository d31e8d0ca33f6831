"""Turns checked depth maps into surfels with their evidence."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from core.geometry.projection import compute_ray_directions, project
from core.geometry.surfaces import compute_pixel_angles, compute_surface_normals
from core.inference.evidence_values import GATE_FLOOR, RESIDUAL_BOUND, quantize_fraction, round_to_half
from core.inference.fusion.consistency import Consensus
from core.records import Cameras, compute_gate
from core.states.surfel.evidence import LOG_RESIDUAL_SCALE, SurfelEvidence
from core.states.surfel.projection import PIXEL_RADIUS, Surfels

# The sweep's confidence counts half for a surfel that lies this far from the swept point, in log depth.
SWEEP_TOLERANCE = 0.08


class ViewSurfels(NamedTuple):
    """What differs between the surfels of a fused state. Apart from the position, it fits half precision."""

    base_position: Float[Tensor, "3 surfel"]
    sight: Float[Tensor, "3 surfel"]
    normal: Float[Tensor, "3 surfel"]
    color: Float[Tensor, "3 surfel"]
    base_distance: Float[Tensor, " surfel"]
    base_radius: Float[Tensor, " surfel"]
    distance_residual: Float[Tensor, " surfel"]
    confidence: Float[Tensor, " surfel"]
    uncertainty: Float[Tensor, " surfel"]
    view_index: Int[Tensor, " surfel"]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join `parts`."""
        return cls(*(torch.cat(fields, -1) for fields in zip(*parts, strict=True)))

    def select(self, indices: Tensor) -> Self:
        """Keep the surfels at `indices`."""
        return type(self)(*(field.index_select(-1, indices) for field in self))

    def build_evidence(self) -> SurfelEvidence:
        """Return the evidence. Completion changes only the distance, and each surfel has one source view."""
        confidence = self.confidence[None]
        zeros = confidence.new_zeros(()).expand_as(confidence)
        return SurfelEvidence(
            confidence=confidence,
            unknown_probability=1 - confidence,
            provenance=confidence.new_ones(()).expand_as(confidence[None]),
            provenance_indices=self.view_index[None, None],
            gate=compute_gate(confidence, GATE_FLOOR),
            base_density_logits=zeros,
            base_color=self.color[None],
            base_position=self.base_position[None],
            base_distance=self.base_distance[None],
            base_radius=self.base_radius[None],
            density_residual=zeros,
            color_logit_residual=zeros.expand(1, 3, -1),
            distance_residual=self.distance_residual[None],
            radius_residual=zeros,
        )

    def build_geometry(self, evidence: SurfelEvidence) -> Surfels:
        """Return the completed geometry, given the result of `build_evidence`."""
        position, radius = (
            evidence.compute_position(self.sight[None])[0],
            evidence.compute_radius()[0],
        )
        return Surfels(position, self.sight, self.normal, radius, self.uncertainty, evidence.base_density_logits[0])


def build_view_surfels(
    cameras: Cameras,
    neighbor_cameras: Cameras,
    view_index: int,
    color: Float[Tensor, "3 height width"],
    base_depth: Float[Tensor, "height width"],
    sweep_confidence: Float[Tensor, "height width"],
    consensus: Consensus,
) -> ViewSurfels:
    """Return a surfel for each pixel of one view, whose `cameras` and depths are in grid coordinates.

    Its base is the swept point, and its residual moves it to the consensus depth. Only a base that one of
    `neighbor_cameras` also frames has confidence.
    """
    directions, depth = compute_ray_directions(cameras)[0], consensus.depth.view(1, *base_depth.shape)
    normal = compute_surface_normals(directions * depth[:, None], depth.log())[0].flatten(1)
    angles, directions = compute_pixel_angles(cameras, directions).flatten(), directions[0].flatten(1)
    length, base_depth = directions.square().sum(0).sqrt(), base_depth.flatten()
    sight, log_ratio = directions / length, (consensus.depth / base_depth).log()
    position = torch.addcmul(cameras.position[0, 0, :, None], directions, base_depth)
    closeness = project(neighbor_cameras, position.T[None]).visible[0].any(0) / (
        1 + (log_ratio / SWEEP_TOLERANCE).square()
    )
    confidence = quantize_fraction(sweep_confidence.flatten() * closeness * consensus.photo_consistency)
    residual = log_ratio / (LOG_RESIDUAL_SCALE * compute_gate(confidence, GATE_FLOOR))
    values = (
        sight,
        normal.where(normal.square().sum(0) > 0.99, -sight),
        color.flatten(1),
        base_depth * length,
        PIXEL_RADIUS * angles * base_depth * length,
        residual.clamp(-RESIDUAL_BOUND, RESIDUAL_BOUND),
        confidence,
        consensus.uncertainty,
    )
    view_indices = torch.full_like(length, view_index, dtype=torch.int16)
    return ViewSurfels(*(position, *map(round_to_half, values), view_indices))
