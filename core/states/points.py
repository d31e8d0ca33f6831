"""What the representations that are unordered sets of primitives share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import attrs
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.errors import ContractError
from core.geometry.projection import unproject
from core.precision import full_precision
from core.records import LabelledViews, PointValues, SceneState, Volume

# The number of primitives that `at` blends for each point, and that `increase_density_near` edits.
NEIGHBOR_COUNT, EDITED_COUNT = 8, 32
MAX_DENSITY_LOGIT = 20

# Reads a per-primitive field at the neighbors of each query point.
Gather = Callable[[Float[Tensor, "batch channel site"]], Float[Tensor, "batch channel point neighbor"]]


@attrs.frozen(eq=False)
class PointSetState(SceneState):
    """Primitives at `position`, in grid coordinates, which may lie outside the volume's box.

    `uncertainty` is the expected relative error of each one's depth, and the last `backdrop` only fill gaps.
    A subclass declares those three fields, and names its evidence class first in `record_types`.
    """

    # False if the run that predicted `uncertainty` never compared it with true depth. It is then not rendered.
    has_calibrated_uncertainty: bool = attrs.field(default=True, kw_only=True)

    if TYPE_CHECKING:

        @property
        def position(self) -> Float[Tensor, "batch 3 site"]: ...
        @property
        def uncertainty(self) -> Float[Tensor, "batch site"]: ...
        @property
        def backdrop(self) -> int: ...

    @property
    def bounds(self) -> None:
        """None, since the primitives can lie anywhere."""

    @property
    def layers(self) -> tuple[slice, slice]:
        """The slices of the surface primitives and of the backdrop primitives."""
        surface_count = self.position.shape[-1] - self.backdrop
        return slice(surface_count), slice(surface_count, None)

    def get_site_positions(self) -> Float[Tensor, "batch site 3"]:
        """Return the positions of the primitives before completion moved them."""
        return getattr(self.evidence, "base_position", self.position).mT

    def get_site_displacements(self) -> Float[Tensor, "batch site 3"]:
        """Return how far completion moved each primitive, in voxels."""
        return self.position.mT - self.get_site_positions()

    def get_background_mask(self) -> Bool[Tensor, "batch site"]:
        """Mark the backdrop."""
        mask = super().get_background_mask()
        mask[:, self.layers[1]] = True
        return mask

    def increase_density_near(self, point: Float[Tensor, " 3"]) -> tuple[Self, Float[Tensor, ""]]:
        """Make the surface primitives that are nearest to `point` denser."""
        distance = (self.position[0, :, self.layers[0]] - point[:, None]).square().sum(0).sqrt()
        distance, indices = distance.topk(min(EDITED_COUNT, len(distance)), largest=False)
        logits = self.density_logits.clone()
        logits[0, indices] += 3
        return attrs.evolve(self, density_logits=logits), (distance + self._compute_extents()[0, indices]).max()

    @full_precision
    def at(self, points: Float[Tensor, "batch point 3"]) -> PointValues:
        """Blend the primitives nearest to the world `points`. Density and evidence are zero outside them."""
        from scipy.spatial import KDTree

        grid_points, surface = self.volume.to_grid(points), self.layers[0]
        items = zip(self.position[..., surface].detach().mT.cpu(), grid_points.detach().cpu(), strict=True)
        ranks = range(1, min(NEIGHBOR_COUNT, surface.stop) + 1)
        indices = torch.stack(
            [torch.from_numpy(KDTree(sites).query(queries, ranks)[1]) for sites, queries in items]
        )
        flat_indices = indices.to(points.device).flatten(1)

        def gather(values: Tensor) -> Tensor:
            return values.take_along_dim(flat_indices[:, None], -1).unflatten(-1, indices.shape[1:])

        density, log_weights = self._evaluate_neighbors(gather(self.position) - grid_points.mT[..., None], gather)
        density, weights = density.sum(-1) / self.volume.voxel_size[:, None, None].float(), log_weights.softmax(-1)
        color = (weights * gather(self.color)).sum(-1)
        if self.evidence is None:
            return PointValues(density[:, 0], color)
        provenance = torch.stack([self._gather_provenance(*item) for item in enumerate(flat_indices)])
        fields = (gather(self.evidence.confidence[:, None]), provenance.unflatten(-1, indices.shape[1:]))
        confidence, provenance = ((weights * field).sum(-1) * (density > 0) for field in fields)
        return PointValues(density[:, 0], color, confidence[:, 0], provenance)

    @abstractmethod
    def _compute_extents(self) -> Float[Tensor, "batch site"]:
        """Return the distance from its center, in voxels, beyond which each primitive has no effect."""

    @abstractmethod
    def _evaluate_neighbors(
        self, offset: Float[Tensor, "batch 3 point neighbor"], gather: Gather
    ) -> tuple[Tensor, Tensor]:
        """Return each neighbor's density per voxel at `offset` from it, and its log blending weight."""

    def _gather_provenance(self, batch_index: int, indices: Int[Tensor, " index"]) -> Float[Tensor, "view index"]:
        """Return the provenance over all context views of the primitives at `indices`."""
        assert self.evidence is not None
        weights = self.evidence.provenance[batch_index][:, indices].float()
        if self.evidence.provenance_indices is None:
            return weights
        view_indices = self.evidence.provenance_indices[batch_index][:, indices].long()
        return weights.new_zeros(self.require_context_cameras().count, len(indices)).scatter_add(
            0, view_indices, weights
        )

    @staticmethod
    def _stack_views(
        images: Iterable[Sequence[Mapping[str, Tensor]]],
    ) -> dict[str, Float[Tensor, "batch channel ray"]]:
        """Join the measurements of each view of each batch item."""
        items = [{name: torch.cat([view[name] for view in views], 1) for name in views[0]} for views in images]
        return {name: torch.stack([item[name] for item in items]) for name in items[0]}

    @staticmethod
    def _lift_pixels(views: LabelledViews, volume: Volume) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the grid position, unit ray direction, footprint in voxels and color of every pixel of `views`."""
        assert views.depth is not None
        cameras, depth = (
            volume.localize(views.views.cameras),
            views.depth / volume.voxel_size.float()[:, None, None, None],
        )
        points = unproject(cameras, depth)
        directions = torch.nn.functional.normalize(points - cameras.position[..., None, None], dim=2)
        footprint = (depth / cameras.intrinsics[..., :1, :1]).flatten(1)
        position, sight, color = (
            maps.transpose(1, 2).flatten(2) for maps in (points, directions, views.views.images)
        )
        return position, sight, footprint, color

    def _check_sizes(self) -> None:
        count, evidence_type = self.position.shape[-1], self.record_types[0]
        if not 0 <= self.backdrop < count:
            raise ContractError(f"`backdrop` must be in [0, {count}) for {count} sites, got {self.backdrop}.")
        if self.evidence and not (
            isinstance(self.evidence, evidence_type) and self.evidence.gate.shape[1:] == (count,)
        ):
            raise ContractError(
                f"A {type(self).__name__} of {count} sites needs a {evidence_type.__name__} with as many."
            )

    def _check_values(self) -> None:
        self._require_range("position")
        self._require_range("density_logits", -MAX_DENSITY_LOGIT, MAX_DENSITY_LOGIT)
        self._require_range("color", 0, 1)
        self._require_range("uncertainty", 0)
        view_indices = self.evidence.provenance_indices if self.evidence else None
        if view_indices is not None and view_indices.max() >= (view_count := self.require_context_cameras().count):
            raise ContractError(f"`provenance_indices` must be below the number of context views, {view_count}.")
