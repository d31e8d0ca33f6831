"""A multiplane image as a representation, and a small architecture that predicts one."""

from collections.abc import Collection
from typing import Self

import attrs
import torch
from jaxtyping import Float
from torch import Tensor, nn

import core
from core.geometry import compute_ray_directions
from core.records import COLOR_MARGIN, bound_residual, compute_gate

GATE_FLOOR, RESIDUAL_BOUND = 0.25, 4.0
# Confidence is 1/e where the context views' colors have this standard deviation.
COLOR_TOLERANCE = 0.03


@attrs.frozen(eq=False)
class MultiplaneState(core.SceneState):
    """Semi-transparent planes, one through each layer of voxel centers along z, visible from the front."""

    name = "multiplane"
    has_fixed_sites = True

    density_logits: Float[Tensor, "batch x y plane"]
    color: Float[Tensor, "batch 3 x y plane"]

    @classmethod
    def build_example(cls, views: core.LabelledViews, volume: core.Volume) -> Self:
        """Make the planes opaque at and behind the depth of the first view."""
        assert views.depth is not None
        uv, depth, _ = core.project(volume.localize(views.views.cameras), volume.voxel_centres())
        rgbd = torch.cat([views.views.images, views.depth[:, :, None]], 2)
        color, surface_depth = core.sample_images(rgbd, uv)[:, 0].split([3, 1], 1)
        logits = (4 * (depth[:, 0] - surface_depth[:, 0] / volume.voxel_size[:, None].float())).clamp(-8, 8)
        return cls(volume, logits.unflatten(-1, volume.shape), color.unflatten(-1, volume.shape))

    @staticmethod
    def compute_site_opacity(logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Return the alpha of a texel."""
        return logits.sigmoid()

    def get_site_positions(self) -> Float[Tensor, "batch site 3"]:
        """Return the texel centers."""
        return self.volume.voxel_centres()

    @core.full_precision
    def at(self, points: Float[Tensor, "batch point 3"]) -> core.PointValues:
        """Interpolate between the planes, each of which is treated as one voxel thick."""
        values = self._sample_fields(self.volume.to_grid(points))
        density = values["opacity"][:, 0] / self.volume.voxel_size[:, None].float()
        confidence = values["confidence"][:, 0] if self.evidence else None
        return core.PointValues(density, values["rgb"], confidence, values.get("provenance"))

    def render_measurements(
        self, cameras: core.Cameras, measurements: Collection[str]
    ) -> dict[str, Float[Tensor, "batch channel ray"]]:
        """Intersect each ray with every plane, and alpha-composite front to back."""
        direction = compute_ray_directions(cameras).flatten(3).mT[..., None, :]
        origin = cameras.position[:, :, None, None]
        plane_z = torch.arange(self.volume.shape[2], device=direction.device) + 0.5
        depth = ((plane_z - origin[..., 2]) / direction[..., 2].clamp_min(1e-3)).clamp_min(0)
        samples = self._sample_fields((origin + depth[..., None] * direction).flatten(1, 3))
        samples = {name: values.unflatten(-1, (-1, len(plane_z))) for name, values in samples.items()}

        depth = depth.flatten(1, 2)[:, None]
        alpha = samples.pop("opacity") * (depth > 0)
        transmittance = (1 - alpha).cumprod(-1)
        weights = alpha * nn.functional.pad(transmittance[..., :-1], (1, 0), value=1)
        result = {name: (weights * values).sum(-1) for name, values in samples.items()}
        opacity = 1 - transmittance[..., -1]
        return result | {
            "opacity": opacity,
            "depth": (weights * depth).sum(-1) + transmittance[..., -1] * depth[..., -1],
            "normal": nn.functional.pad(-opacity, (0, 0, 2, 0)),
        }

    def _sample_fields(self, points: Float[Tensor, "batch point 3"]) -> dict[str, Tensor]:
        """Interpolate every field at `points` in grid coordinates. Borders extend outwards."""
        fields = {"opacity": self.density_logits[:, None].sigmoid(), "rgb": self.color}
        if self.evidence:
            fields |= {"confidence": self.evidence.confidence[:, None], "provenance": self.evidence.provenance}
        return {name: core.sample_grid(values, points) for name, values in fields.items()}


class Multiplane(core.Architecture):
    """A plane sweep gives the evidence, and two convolutions give a bounded, gated residual."""

    name = "multiplane"
    residual_bound = RESIDUAL_BOUND

    def __init__(self, config: None = None) -> None:
        super().__init__(config)
        self.hidden, self.head = nn.Conv3d(4, 8, 3, padding=1), nn.Conv3d(8, 4, 3, padding=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, context: core.Views, volume: core.Volume) -> MultiplaneState:
        """Average the views that frame each texel, and measure how well they agree."""
        uv, _, in_frustum_mask = core.project(volume.localize(context.cameras), volume.voxel_centres())
        colors = core.sample_images(context.images, uv).unflatten(-1, volume.shape)
        mask = in_frustum_mask.unflatten(-1, volume.shape)
        provenance = mask / mask.sum(1, keepdim=True).clamp_min(1)
        color = (provenance[:, :, None] * colors).sum(1)
        variance = (provenance * (colors - color[:, None]).square().mean(2)).sum(1)
        confidence = (-variance / COLOR_TOLERANCE**2).exp() * (mask.sum(1) >= 2)

        features = nn.functional.gelu(self.hidden(torch.cat([color, confidence[:, None]], 1)))
        residual = bound_residual(self.head(features).float(), RESIDUAL_BOUND)
        evidence = core.StateEvidence(
            confidence=confidence,
            unknown_probability=1 - confidence,
            provenance=provenance,
            base_density_logits=4 * confidence - 3,
            base_color=color.clamp(COLOR_MARGIN, 1 - COLOR_MARGIN),
            density_residual=residual[:, 0],
            color_logit_residual=residual[:, 1:],
            gate=compute_gate(confidence, GATE_FLOOR),
        )
        return MultiplaneState(
            volume, evidence.compute_density_logits(), evidence.compute_color(), evidence=evidence
        )


@core.hookimpl
def scene_state_states() -> list[type[core.SceneState]]:
    """Register the representation, so that its files can be loaded."""
    return [MultiplaneState]


@core.hookimpl
def scene_state_architectures() -> list[type[core.Architecture]]:
    """Register the architecture."""
    return [Multiplane]
