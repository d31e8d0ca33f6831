"""The scene state: the interface between architectures, the renderer and everything else."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar, Self

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.errors import ContractError
from core.plugin import Plugin
from core.records.base import TensorRecord
from core.records.cameras import Cameras
from core.records.evidence import StateEvidence
from core.records.splats import Splats
from core.records.surface import Surface
from core.records.views import LabelledViews
from core.records.volume import Volume

# `rasterize_to_grid` uses this many cells for each voxel along x and z.
RASTER_CELLS_PER_VOXEL = 4


@attrs.frozen(eq=False)
class PointValues(TensorRecord):
    """The values of a state at query points. `density` is optical depth per world unit."""

    density: Float[Tensor, "batch point"]
    color: Float[Tensor, "batch 3 point"]
    confidence: Float[Tensor, "batch point"] | None = None
    provenance: Float[Tensor, "batch source point"] | None = None


@attrs.frozen(eq=False)
class SceneState(TensorRecord, Plugin, ABC):
    """Density, color and, optionally, evidence at 3D points.

    A subclass is a *representation*. It stores one value at each *site* (a voxel, a surfel, a Gaussian), implements
    the abstract methods, and is registered through the `scene_state_states` hook so that its files can be loaded.
    `volume` defines the grid coordinates. `context_cameras` are the input views, in the order of the provenance.
    """

    kind = "representation"
    separate_axes = ("context_cameras",)
    # The representation's own nested record classes, which its files may name.
    record_types: ClassVar[tuple[type[TensorRecord], ...]] = ()
    # True if the sites depend on the volume alone, so that two states in one volume compare site by site.
    has_fixed_sites: ClassVar[bool] = False

    volume: Volume
    density_logits: Float[Tensor, " batch *site"]
    color: Float[Tensor, "batch 3 *site"]
    evidence: StateEvidence | None = attrs.field(default=None, kw_only=True)
    context_cameras: Cameras | None = attrs.field(default=None, kw_only=True)

    @abstractmethod
    def at(self, points: Float[Tensor, "batch point 3"]) -> PointValues:
        """Return density, color and evidence at `points`, which are in world coordinates."""

    @abstractmethod
    def render_measurements(
        self, cameras: Cameras, measurements: Collection[str]
    ) -> dict[str, Float[Tensor, "batch channel ray"]]:
        """Return at least the named `measurements` for `cameras`, both in grid coordinates.

        Rays are ordered by view, row and column. `core.render` validates the names, normalizes normals and converts
        the results to the world frame. `cameras` may be a tile of larger images: a constant that depends on the
        image size must come from `cameras.full_image_bounds`.
        """

    @abstractmethod
    def get_site_positions(self) -> Float[Tensor, "batch site 3"]:
        """Return the grid coordinates at which the evidence was gathered, in the order of the flattened sites."""

    @staticmethod
    @abstractmethod
    def compute_site_opacity(logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Return the fraction of a ray that one site with density `logits` absorbs."""

    @classmethod
    def build_example(cls, views: LabelledViews, volume: Volume) -> Self | None:
        """Return a state in `volume` that shows the surface of `views`, whose depth is exact, for `core check`.

        The default, None, reports the representation's checks as not run.
        """
        return None

    @property
    def bounds(self) -> Volume | None:
        """The box outside which the state can hold no surface, or None if it is unbounded."""
        return self.volume

    def require_context_cameras(self) -> Cameras:
        """Return the context cameras, which every state from `encode` has."""
        if self.context_cameras is None:
            raise ContractError("This state does not record its context cameras. Make it with `core encode`.")
        return self.context_cameras

    def with_evidence(self, evidence: StateEvidence) -> Self:
        """Return the state that `evidence` and its gated residuals describe, at the same sites."""
        return attrs.evolve(
            self,
            density_logits=evidence.compute_density_logits(),
            color=evidence.compute_color(),
            evidence=evidence,
        )

    def without_completion(self) -> Self:
        """Return the state that the evidence alone supports."""
        if self.evidence is None:
            raise ContractError("This state holds no evidence, so its completion cannot be removed.")
        return self.with_evidence(self.evidence.without_residuals())

    def describe_size(self) -> str:
        """Return the number of sites, as text for the command line."""
        return f"{self.density_logits[0].numel():,} sites"

    def extract_mesh(self, *, whole: bool = False) -> Surface | None:
        """Mesh a batch of one on the CPU, or return None to have the rendered depth meshed instead.

        `whole` also keeps the surfaces that lie outside every context view.
        """
        return None

    def to_splats(self) -> Splats | None:
        """Return the state as 3D Gaussians for export, or None if the representation has no such form."""
        return None

    def get_site_displacements(self) -> Float[Tensor, "batch site 3"]:
        """Return how far completion moved each site from `get_site_positions`, in grid coordinates."""
        return torch.zeros_like(self.get_site_positions())

    def get_background_mask(self) -> Bool[Tensor, "batch site"]:
        """Mark the flattened sites that only fill gaps and claim no surface."""
        return torch.zeros_like(self.density_logits.flatten(1), dtype=torch.bool)

    def compute_decomposition_errors(self, evidence: StateEvidence) -> list[Tensor]:
        """Return the relative errors of the fields other than density and color, against those of `evidence`."""
        return []

    def compute_source_view_depth(self, cameras: Cameras) -> Float[Tensor, "batch view height width"]:
        """Return planar depth in world units at the context `cameras`, or 0 where there is none."""
        depth = self.render_measurements(self.volume.localize(cameras), {"depth"})["depth"]
        depth = depth * self.volume.voxel_size[:, None, None].float()
        return depth.view(-1, cameras.count, cameras.height, cameras.width)

    def increase_density_near(self, point: Float[Tensor, " 3"]) -> tuple[Self, Float[Tensor, ""]] | None:
        """Make the first batch item denser around `point`, or return None if that is not supported.

        Returns the edited state and the half-width of a cube around `point` that holds the edit, in grid units.
        """
        return None

    def rasterize_to_grid(self, values: Float[Tensor, " channel *site"]) -> Float[Tensor, "channel x y z"]:
        """Average the first batch item's per-site `values` over cells of the volume. Empty cells are 0."""
        positions, values = self.get_site_positions()[0], values.flatten(1)
        cells_per_voxel = positions.new_tensor([RASTER_CELLS_PER_VOXEL, 1, RASTER_CELLS_PER_VOXEL])
        shape = (cells_per_voxel * positions.new_tensor(self.volume.shape)).long()
        cells = (positions * cells_per_voxel).floor().long()
        valid_mask = ((cells >= 0) & (cells < shape)).all(1) & ~self.get_background_mask()[0]
        x, y, z = cells[valid_mask].T
        indices = ((x * shape[1] + y) * shape[2] + z).expand(len(values), -1)
        grid = values.new_zeros(len(values), int(shape.prod()))
        grid.scatter_reduce_(1, indices, values[:, valid_mask], "mean", include_self=False)
        return grid.view(-1, *shape.tolist())
