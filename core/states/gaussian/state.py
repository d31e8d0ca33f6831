"""The Gaussian representation: standard 3D Gaussians with spherical harmonics."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Self

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.errors import ContractError
from core.geometry.quaternions import matrix_to_quaternion, quaternion_to_matrix
from core.plugin import hookimpl
from core.records import SH_DEGREE_0, Cameras, LabelledViews, SceneState, Splats, StateEvidence, Volume
from core.states.gaussian.evidence import GaussianEvidence
from core.states.gaussian.harmonics import COEFFICIENT_COUNTS, rotate_harmonics
from core.states.gaussian.layout import Gaussians
from core.states.gaussian.projection import pack_cameras
from core.states.gaussian.renderer import FieldReader, Layers, compute_normals, render_gaussians
from core.states.points import Gather, PointSetState

# Opacity is sigmoid(OPACITY_SHARPNESS * density_logits), so a bounded residual can clear a confident Gaussian.
OPACITY_SHARPNESS = 2.0
# A Gaussian contributes to no pixel beyond this many standard deviations.
SUPPORT_RADIUS = math.sqrt(2 * math.log(255))


@attrs.frozen(eq=False)
class GaussianState(PointSetState):
    """Anisotropic Gaussians in grid coordinates, alpha-composited in depth order over black, as splat viewers do.

    `log_scale` holds the log standard deviations along the axes of `quaternion` (w, x, y, z), of any norm.
    The color towards a camera is `color` plus `harmonics`, which holds RGB for each of the 0, 3, 8 or 15
    coefficients above degree 0. The last `backdrop` Gaussians lie behind all others, and count as no surface.
    """

    name = "gaussian"
    record_types = (GaussianEvidence,)

    density_logits: Float[Tensor, "batch gaussian"]
    color: Float[Tensor, "batch 3 gaussian"]
    position: Float[Tensor, "batch 3 gaussian"]
    log_scale: Float[Tensor, "batch 3 gaussian"]
    quaternion: Float[Tensor, "batch 4 gaussian"]
    harmonics: Float[Tensor, "batch harmonic gaussian"]
    uncertainty: Float[Tensor, "batch gaussian"]
    backdrop: int = 0

    @classmethod
    def build_example(cls, views: LabelledViews, volume: Volume) -> Self:
        """Put one round Gaussian at each pixel of `views`."""
        position, _, footprint, color = cls._lift_pixels(views, volume)
        quaternion = torch.cat([torch.ones_like(color[:, :1]), torch.zeros_like(color)], 1)
        log_scale = (0.4 * footprint).log()[:, None].expand_as(color)
        return cls(
            volume,
            torch.zeros_like(footprint),
            color,
            position,
            log_scale,
            quaternion,
            torch.zeros_like(color).repeat(1, 3, 1),
            torch.full_like(footprint, 0.1),
        )

    @classmethod
    def derive_fields(cls, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the fields that the evidence describes."""
        if (evidence := fields.get("evidence")) is None:
            return {}
        return {
            "density_logits": evidence.compute_density_logits(),
            "color": evidence.compute_color(),
            **evidence.compute_fields(),
        }

    @staticmethod
    def compute_site_opacity(logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Return the alpha of a Gaussian at its center."""
        return (OPACITY_SHARPNESS * logits).sigmoid()

    def get_gaussians(self, batch_index: int) -> Gaussians:
        """Return the fields of one batch item, as the kernels take them."""
        opacity_logit = OPACITY_SHARPNESS * self.density_logits[:, None]
        fields = (self.position, self.log_scale, self.quaternion, opacity_logit, self.color, self.harmonics)
        return Gaussians(*(field[batch_index].float() for field in fields))

    def render_measurements(
        self, cameras: Cameras, measurements: Collection[str]
    ) -> dict[str, Float[Tensor, "batch channel ray"]]:
        """Composite the Gaussians in `cameras`."""
        requires_grad = torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in self.named_tensors())
        all_layers = self._pack_layers() if requires_grad else self._cached_layers
        size, packed_cameras = (cameras.height, cameras.width), pack_cameras(cameras)
        return self._stack_views(
            [
                render_gaussians(layers, camera, size, self._get_fields(batch_index, camera[9:12], measurements))
                for camera in packed_cameras[batch_index]
            ]
            for batch_index, layers in enumerate(all_layers)
        )

    def with_evidence(self, evidence: StateEvidence) -> Self:
        """Return the state that `evidence` and its gated residuals describe."""
        assert isinstance(evidence, GaussianEvidence)
        return attrs.evolve(super().with_evidence(evidence), **evidence.compute_fields())

    def describe_size(self) -> str:
        """Return the number of Gaussians."""
        return f"{self.position.shape[-1]:,} Gaussians"

    def compute_decomposition_errors(self, evidence: StateEvidence) -> list[Tensor]:
        """Return the errors of the geometry and the harmonics, relative to their magnitude where that exceeds 1."""
        assert isinstance(evidence, GaussianEvidence)
        expected = evidence.compute_fields()
        return [(getattr(self, name) - values) / values.abs().clamp_min(1) for name, values in expected.items()]

    def to_splats(self) -> Splats:
        """Convert the Gaussians and their harmonics to the world frame."""
        rotation, coefficients = self.volume.rotation, self.harmonics.unflatten(1, (-1, 3))
        rotated = [
            rotate_harmonics(values.flatten(1), matrix)
            for values, matrix in zip(coefficients, rotation, strict=True)
        ]
        harmonics = torch.cat(
            [(self.color[:, None] - 0.5) / SH_DEGREE_0, torch.stack(rotated).view_as(coefficients)], 1
        )
        return Splats(
            self.volume.to_world(self.position.mT),
            self.log_scale.mT.exp() * self.volume.voxel_size[:, None, None].float(),
            matrix_to_quaternion(rotation[:, None].float() @ quaternion_to_matrix(self.quaternion.mT)),
            self.compute_site_opacity(self.density_logits),
            harmonics.movedim(-1, 1),
            self.evidence.confidence if self.evidence else None,
        )

    def _compute_extents(self) -> Float[Tensor, "batch gaussian"]:
        return SUPPORT_RADIUS * self.log_scale.amax(1).exp()

    def _evaluate_neighbors(
        self, offset: Float[Tensor, "batch 3 point neighbor"], gather: Gather
    ) -> tuple[Tensor, Tensor]:
        rotation, scale = quaternion_to_matrix(gather(self.quaternion).movedim(1, -1)), gather(self.log_scale).exp()
        local_offset = (offset.movedim(1, -1)[..., None, :] @ rotation)[..., 0, :].movedim(-1, 1)
        squared_distance = (local_offset / scale).square().sum(1, keepdim=True)
        # A ray along the shortest axis then loses the Gaussian's opacity.
        optical_depth = torch.nn.functional.softplus(OPACITY_SHARPNESS * gather(self.density_logits[:, None]))
        peak = optical_depth / (math.sqrt(2 * math.pi) * scale.amin(1, keepdim=True))
        density = peak * (-0.5 * squared_distance).exp() * (squared_distance < SUPPORT_RADIUS**2)
        return density, -0.5 * squared_distance

    def _pack_layers(self) -> list[Layers]:
        items = map(self.get_gaussians, range(len(self.position)))
        surface, backdrop, default_depth = *self.layers, max(self.volume.shape) / 2
        return [Layers(item.select(surface).pack(), item.select(backdrop).pack(), default_depth) for item in items]

    @cached_property
    def _cached_layers(self) -> list[Layers]:
        with torch.inference_mode(False), torch.no_grad():
            return self._pack_layers()

    def _get_fields(
        self, batch_index: int, viewpoint: Float[Tensor, " 3"], measurements: Collection[str]
    ) -> dict[str, FieldReader]:
        fields: dict[str, FieldReader] = {
            "normal": lambda indices: compute_normals(self.get_gaussians(batch_index).select(indices), viewpoint),
            "uncertainty": lambda indices: self.uncertainty[batch_index, None, indices].float(),
        }
        if evidence := self.evidence:
            fields["confidence"] = lambda indices: evidence.confidence[batch_index, None, indices].float()
            fields["provenance"] = lambda indices: self._gather_provenance(batch_index, indices)
        return {name: read for name, read in fields.items() if name in measurements}

    def _check_sizes(self) -> None:
        super()._check_sizes()
        if self.harmonics.shape[1] not in (allowed := [3 * count for count in COEFFICIENT_COUNTS]):
            raise ContractError(f"GaussianState.harmonics needs {allowed} channels, got {self.harmonics.shape[1]}.")

    def _check_values(self) -> None:
        super()._check_values()
        for name in ("log_scale", "quaternion", "harmonics"):
            self._require_range(name)


@hookimpl
def scene_state_states() -> list[type[SceneState]]:
    """Register the representation."""
    return [GaussianState]
