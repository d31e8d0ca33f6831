"""The surfel representation: small discs on the surfaces, and an optional layer of large ones that fills gaps."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.errors import ContractError
from core.geometry.projection import project
from core.plugin import hookimpl
from core.records import SH_DEGREE_0, Cameras, LabelledViews, SceneState, Splats, StateEvidence, Volume
from core.records.color import shift_color_logits
from core.states.points import Gather, PointSetState
from core.states.surfel.evidence import SurfelEvidence
from core.states.surfel.exposure import interpolate_exposure
from core.states.surfel.projection import MIN_INCIDENCE_COSINE, PIXEL_RADIUS, Blending, SurfelCamera, Surfels
from core.states.surfel.renderer import Layer, Layers, render_surfels
from core.states.surfel.sparse_provenance import split_by_source_view

# The uncertainty of the evidence-only state, which no learned value may change.
EVIDENCE_UNCERTAINTY = 0.1
# The standard deviations of a surfel's Gaussian, in radii.
SPLAT_SCALES = (0.5, 0.5, 0.05)


@attrs.frozen(eq=False)
class SurfelState(PointSetState):
    """Soft discs in the volume's grid coordinates, which may lie outside its box.

    A surfel is a circle of `radius` viewed along its unit source ray `sight`, and lies in the plane of its unit
    `normal`. It covers exp(density_logits) of a ray through its center. `uncertainty` is the expected relative
    error of its depth. The last `backdrop` surfels, if any, are visible only where the others leave a gap;
    without any, gaps are inpainted. `blending` holds the fields of `Blending`. If `exposure` is given, the colors
    are equalized, and a rendering shifts their logits by the exposure of the nearest context views.
    """

    name = "surfel"
    record_types = (SurfelEvidence,)

    density_logits: Float[Tensor, "batch surfel"]
    color: Float[Tensor, "batch 3 surfel"]
    position: Float[Tensor, "batch 3 surfel"]
    sight: Float[Tensor, "batch 3 surfel"]
    normal: Float[Tensor, "batch 3 surfel"]
    radius: Float[Tensor, "batch surfel"]
    uncertainty: Float[Tensor, "batch surfel"]
    backdrop: int = 0
    blending: tuple[int, int, float, float, float] = attrs.field(default=(7, 3, 0.03, 1.0, 0.0), kw_only=True)
    exposure: Float[Tensor, "batch context_view 3"] | None = attrs.field(default=None, kw_only=True)

    @classmethod
    def build_example(cls, views: LabelledViews, volume: Volume) -> Self:
        """Put one surfel at each pixel of `views`, facing its camera."""
        position, sight, footprint, color = cls._lift_pixels(views, volume)
        logits, uncertainty = torch.zeros_like(footprint), torch.full_like(footprint, 0.01)
        return cls(volume, logits, color, position, sight, -sight, PIXEL_RADIUS * footprint, uncertainty)

    @classmethod
    def derive_fields(cls, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the position and radius that the evidence describes."""
        if (evidence := fields.get("evidence")) is None:
            return {}
        return {"position": evidence.compute_position(fields["sight"]), "radius": evidence.compute_radius()}

    @staticmethod
    def compute_site_opacity(logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Return the fraction of a ray through its center that a surfel covers."""
        return logits.clamp(max=0).exp()

    def render_measurements(
        self, cameras: Cameras, measurements: Collection[str]
    ) -> dict[str, Float[Tensor, "batch channel ray"]]:
        """Splat the surfels into `cameras`."""
        items = []
        for batch_index in range(len(self.radius)):
            layer, groups = self._get_layer(batch_index, measurements), []
            if "provenance" in measurements and self.evidence and self.evidence.provenance_indices is not None:
                view_indices, view_count = (
                    self.evidence.provenance_indices[batch_index],
                    self.require_context_cameras().count,
                )
                weights = self.evidence.provenance[batch_index] * ~self.get_background_mask()[batch_index]
                groups = split_by_source_view(layer.surfels, weights, view_indices, view_count)
            layers, blending = Layers.split(layer, self.backdrop), Blending(*self.blending)
            views = (SurfelCamera.from_cameras(cameras, batch_index, index) for index in range(cameras.count))
            items.append([render_surfels(layers, camera, blending, groups) for camera in views])
        images = self._stack_views(items)
        if "rgb" in images and self.exposure is not None:
            shift = interpolate_exposure(
                self.exposure, self.volume.localize(self.require_context_cameras()), cameras
            )
            rgb = images["rgb"].unflatten(-1, (cameras.count, -1))
            images["rgb"] = shift_color_logits(rgb, shift.mT[..., None]).flatten(-2)
        return images

    def _get_layer(self, batch_index: int, measurements: Collection[str]) -> Layer:
        geometry = (self.position, self.sight, self.normal, self.radius, self.uncertainty, self.density_logits)
        fields = {"rgb": self.color, "normal": self.normal, "uncertainty": self.uncertainty[:, None]}
        if self.evidence:
            fields["confidence"] = self.evidence.confidence[:, None]
            if self.evidence.provenance_indices is None:
                fields["provenance"] = self.evidence.provenance
        return Layer(
            Surfels(*(field[batch_index].float() for field in geometry)),
            {name: field[batch_index].float() for name, field in fields.items() if name in measurements},
        )

    def with_evidence(self, evidence: StateEvidence) -> Self:
        """Return the state that `evidence` and its gated residuals describe, with the same normals."""
        assert isinstance(evidence, SurfelEvidence)
        return attrs.evolve(
            super().with_evidence(evidence),
            position=evidence.compute_position(self.sight),
            radius=evidence.compute_radius(),
        )

    def without_completion(self) -> Self:
        """Return the state that the evidence alone supports. Its surfels face their source cameras."""
        return attrs.evolve(
            super().without_completion(),
            normal=-self.sight,
            uncertainty=torch.full_like(self.radius, EVIDENCE_UNCERTAINTY),
        )

    def describe_size(self) -> str:
        """Return the number of surfels."""
        return f"{self.radius.shape[1]:,} surfels"

    def compute_decomposition_errors(self, evidence: StateEvidence) -> list[Tensor]:
        """Return the errors of position and radius, as fractions of each surfel's distance."""
        assert isinstance(evidence, SurfelEvidence)
        position_error = (self.position - evidence.compute_position(self.sight)).norm(dim=1)
        return [
            error / evidence.base_distance for error in (position_error, self.radius - evidence.compute_radius())
        ]

    def to_splats(self) -> Splats:
        """Approximate the surface by flat Gaussians. Viewers show the nearest, and do not blend views."""
        surface = self.layers[0]
        normal = self.volume.rotation.float() @ self.normal[..., surface]
        # The shortest rotation from the z axis to the normal, whose sign does not matter.
        x, y, z = (normal * torch.where(normal[:, 2:] < 0, -1, 1)).unbind(1)
        radius = self.radius[:, surface] * self.volume.voxel_size[:, None].float()
        return Splats(
            self.volume.to_world(self.position[..., surface].mT),
            radius[..., None] * radius.new_tensor(SPLAT_SCALES),
            torch.nn.functional.normalize(torch.stack([1 + z, -y, x, torch.zeros_like(z)], -1), dim=-1),
            self.compute_site_opacity(self.density_logits[:, surface]),
            (self.color[..., surface].mT[:, :, None] - 0.5) / SH_DEGREE_0,
            self.evidence.confidence[:, surface] if self.evidence else None,
        )

    def compute_source_view_depth(self, cameras: Cameras) -> Float[Tensor, "batch view height width"]:
        """Return each surfel's own depth in the view with the most provenance, or 0 at a pixel without a surfel."""
        if self.evidence is None:
            return super().compute_source_view_depth(cameras)
        surface, height, width = self.layers[0], cameras.height, cameras.width
        view_index = self.evidence.get_dominant_view()[:, None, surface]
        projection = project(self.volume.localize(cameras), self.position[..., surface].mT)
        u, v = projection.place.detach().take_along_dim(view_index[..., None], 1).unbind(-1)
        row, column = (v * height).long().clamp(0, height - 1), (u * width).long().clamp(0, width - 1)
        depth = projection.depth.take_along_dim(view_index, 1) * self.volume.voxel_size[:, None, None].float()
        maps = depth.new_zeros(len(depth), 1, cameras.count * height * width)
        maps = maps.scatter_reduce(
            2, (view_index * height + row) * width + column, depth, "mean", include_self=False
        )
        return maps.view(-1, cameras.count, height, width)

    def _compute_extents(self) -> Float[Tensor, "batch surfel"]:
        # Besides its tilt, a surfel's uncertainty stretches it along its source ray.
        distance = self.evidence.base_distance if isinstance(self.evidence, SurfelEvidence) else 0
        return self.radius / MIN_INCIDENCE_COSINE + 2 * self.uncertainty * distance

    def _evaluate_neighbors(
        self, offset: Float[Tensor, "batch 3 point neighbor"], gather: Gather
    ) -> tuple[Tensor, Tensor]:
        radius = gather(self.radius[:, None])
        squared_distance = offset.square().sum(1, keepdim=True) / radius.square()
        density = gather(self.density_logits[:, None]).exp() * (1 - squared_distance).clamp_min(0) ** 3 / radius
        return density, -3 * squared_distance

    def _check_values(self) -> None:
        super()._check_values()
        self._require_range("radius", 0)
        for name in ("sight", "normal"):
            if not ((getattr(self, name).square().sum(1) - 1).abs() < 1e-2).all():
                raise ContractError(f"SurfelState.{name} must hold unit vectors.")


@hookimpl
def scene_state_states() -> list[type[SceneState]]:
    """Register the representation."""
    return [SurfelState]
