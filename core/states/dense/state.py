"""The dense representation: one value at each voxel center."""

from collections.abc import Collection
from typing import Self

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.errors import ContractError
from core.geometry.labels import get_valid_depth
from core.geometry.projection import project
from core.geometry.sampling import sample_grid, sample_images
from core.plugin import hookimpl
from core.precision import full_precision
from core.records import Cameras, LabelledViews, PointValues, SceneState, StateEvidence, Surface, Volume
from core.states.dense.density import compute_extinction, compute_voxel_opacity
from core.states.dense.meshing import extract_isosurface
from core.states.dense.renderer import render_dense


@attrs.frozen(eq=False)
class DenseState(SceneState):
    """A voxel grid with one value at each voxel center, interpolated trilinearly."""

    name = "dense"
    has_fixed_sites = True

    density_logits: Float[Tensor, "batch x y z"]
    color: Float[Tensor, "batch 3 x y z"]

    @classmethod
    def from_evidence(cls, volume: Volume, evidence: StateEvidence) -> Self:
        """Build the state that `evidence` and its gated residuals describe, on the grid of `volume`."""
        return cls(volume, evidence.compute_density_logits(), evidence.compute_color(), evidence=evidence)

    @classmethod
    def build_example(cls, views: LabelledViews, volume: Volume) -> Self:
        """Return the truncated signed distance to the first view's depth map, with that view's colors."""
        first = views.map(lambda tensor: tensor[:, :1])
        projection = project(volume.localize(first.views.cameras), volume.voxel_centres())
        maps = torch.cat([get_valid_depth(first)[0][:, :, None], first.views.images.float()], 2)
        depth, color = sample_images(maps, projection.place)[:, 0].split([1, 3], 1)
        logits = (projection.depth - depth / volume.voxel_size[:, None, None].float())[:, 0].clamp(-2, 2)
        return cls(volume, logits.unflatten(-1, volume.shape), color.unflatten(-1, volume.shape))

    compute_site_opacity = staticmethod(compute_voxel_opacity)

    @full_precision
    def at(self, points: Float[Tensor, "batch point 3"]) -> PointValues:
        """Interpolate the grid at world `points`. Outside the volume, density and evidence are zero."""
        grid_points = self.volume.to_grid(points)
        inside_mask = ((grid_points >= 0) & (grid_points <= grid_points.new_tensor(self.volume.shape))).all(-1)
        logits = sample_grid(self.density_logits[:, None].float(), grid_points)[:, 0]
        density = compute_extinction(logits) * inside_mask / self.volume.voxel_size[:, None].float()
        color = sample_grid(self.color.float(), grid_points)
        if self.evidence is None:
            return PointValues(density, color)
        confidence = sample_grid(self.evidence.confidence[:, None], grid_points)[:, 0] * inside_mask
        provenance = sample_grid(self.evidence.provenance, grid_points) * inside_mask[:, None]
        return PointValues(density, color, confidence, provenance)

    def render_measurements(
        self, cameras: Cameras, measurements: Collection[str]
    ) -> dict[str, Float[Tensor, "batch channel ray"]]:
        """March the rays of `cameras` through the grid."""
        return render_dense(self, cameras, measurements)

    def get_site_positions(self) -> Float[Tensor, "batch site 3"]:
        """Return the voxel centers."""
        return self.volume.voxel_centres()

    def describe_size(self) -> str:
        """Return the grid's shape and voxel size."""
        return f"{'x'.join(map(str, self.volume.shape))} voxels of {self.volume.voxel_size.item():.4g} world units"

    def extract_mesh(self, *, whole: bool = False) -> Surface:
        """Run marching cubes on the density logits."""
        return extract_isosurface(self, whole)

    def increase_density_near(self, point: Float[Tensor, " 3"]) -> tuple[Self, Float[Tensor, ""]]:
        """Fill the 2x2x2 block of voxels that is nearest to `point`."""
        center = point.round().clamp(torch.ones_like(point), point.new_tensor(self.volume.shape) - 1)
        x, y, z = center.long().tolist()
        logits = self.density_logits.clone()
        logits[0, x - 1 : x + 1, y - 1 : y + 1, z - 1 : z + 1] += 10
        # Interpolation extends the block by half a voxel, and the rest is margin.
        return attrs.evolve(self, density_logits=logits), (center - point).abs().max() + 2

    def rasterize_to_grid(self, values: Float[Tensor, " channel *site"]) -> Float[Tensor, "channel x y z"]:
        """Return `values`, which are on the grid already."""
        return values

    def _check_sizes(self) -> None:
        for grid in (self.density_logits, *([self.evidence.confidence] if self.evidence else [])):
            if grid.shape[1:] != self.volume.shape:
                raise ContractError(
                    f"The state's grid is {tuple(grid.shape[1:])} but its volume is {self.volume.shape}."
                )

    def _check_values(self) -> None:
        self._require_range("density_logits")
        self._require_range("color", 0, 1)


@hookimpl
def scene_state_states() -> list[type[SceneState]]:
    """Register the representation."""
    return [DenseState]
