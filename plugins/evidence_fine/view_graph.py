"""The source views of each view, and the geometry that maps its pixels into them.

The batch and view axes are flattened into one `image` axis. Image coordinates are fractions of the width and
height, so one graph serves every resolution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import attrs
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.geometry import compute_frustum_mask, compute_pixel_centers, compute_unprojection_matrices, sample_images
from core.precision import full_precision
from core.records import Cameras

# Depth in a source view is clamped to this.
MIN_SOURCE_DEPTH = 1e-6
# A sample that draws more than this fraction from invalid pixels is not matched.
MAX_INVALID_FRACTION = 0.05

Maps = Float[Tensor, "image height width"]
# Maps whose size or image count differs from that of the other arguments.
AnyMaps = Float[Tensor, "_image _height _width"]


class WarpedSources(NamedTuple):
    """Maps of the source views sampled at depth hypotheses, and each hypothesis's planar depth in those views."""

    values: Float[Tensor, "image source channel *hypothesis height width"]
    depth: Float[Tensor, "image source *hypothesis height width"]
    in_frustum_mask: Bool[Tensor, "image source *hypothesis height width"]


@attrs.frozen(eq=False, kw_only=True)
class ViewGraph:
    """The reference images `indices` of a set of images, each with a fixed number of source images.

    `reprojection` maps (u * z, v * z, z, 1) to homogeneous coordinates in a source, and is zero for an absent one.
    `parallax` is the displacement, in image widths, between a point at `typical_depth` and one at infinity.
    Colors are centered on the mean of the images in `exposure_group_indices`.
    """

    indices: slice
    source_indices: Int[Tensor, "image source"]
    exposure_group_indices: Int[Tensor, "image member"]
    reprojection: Float[Tensor, "image source 3 4"]
    inverse_intrinsics: Float[Tensor, "image 3 3"]
    typical_depth: Float[Tensor, "image 1 1"]
    source_typical_depth: Float[Tensor, "image source 1 1"]
    parallax: Float[Tensor, "image 1 1"]
    # Unlike the other fields, this covers every image of the set. It is 1 at pixels that must not be matched.
    invalid_fraction: Float[Tensor, "all_images 1 _ _"] | None = None

    @classmethod
    @full_precision
    def from_cameras(
        cls,
        cameras: Cameras,
        source_indices: Int[Tensor, "batch view source"],
        source_mask: Bool[Tensor, "batch view source"],
        typical_depth: Float[Tensor, "batch view"],
        parallax: Float[Tensor, "batch view"],
        exposure_group_indices: Int[Tensor, "batch view member"],
        invalid_fraction: Float[Tensor, "all_images 1 _ _"] | None = None,
    ) -> Self:
        """Flatten a batch of views. The indices count the views of each batch item from 0."""
        cameras = cameras.resized(1, 1)
        first_indices = cameras.count * torch.arange(len(source_indices), device=source_indices.device)
        sources, group = (
            (indices + first_indices[:, None, None]).flatten(0, 1)
            for indices in (source_indices, exposure_group_indices)
        )
        unprojection, position = compute_unprojection_matrices(cameras), cameras.position.flatten(0, 1)
        projection = (cameras.intrinsics @ cameras.rotation.mT).flatten(0, 1)[sources]
        translation = (position[:, None] - position[sources])[..., None]
        reprojection = torch.cat([projection @ unprojection.flatten(0, 1)[:, None], projection @ translation], -1)
        flat_depth = typical_depth.reshape(-1, 1, 1)
        return cls(
            indices=slice(0, len(sources)),
            source_indices=sources,
            exposure_group_indices=group,
            reprojection=reprojection * source_mask.flatten(0, 1)[..., None, None],
            inverse_intrinsics=(cameras.rotation.mT @ unprojection).flatten(0, 1),
            typical_depth=flat_depth,
            source_typical_depth=flat_depth[sources],
            parallax=parallax.reshape(-1, 1, 1),
            invalid_fraction=invalid_fraction,
        )

    def __len__(self) -> int:
        return len(self.source_indices)

    def select_chunk(self, indices: slice) -> Self:
        """Keep the reference images `indices` of a graph that has all of them."""
        fields = attrs.asdict(self, recurse=False).items()
        chunk = {name: values[indices] for name, values in fields if name not in ("indices", "invalid_fraction")}
        return attrs.evolve(self, indices=indices, **chunk)

    def gather_sources(self, values: Float[Tensor, " all_images *shape"]) -> Float[Tensor, "image source *shape"]:
        """Return the `values` of each reference image's sources."""
        return values.index_select(0, self.source_indices.flatten()).unflatten(0, self.source_indices.shape)

    def warp_sources(
        self, maps: Float[Tensor, "all_images channel _ _"], depth: Float[Tensor, "image *hypothesis height width"]
    ) -> WarpedSources:
        """Sample the `maps` of the sources where the reference pixels project at planar `depth`."""
        height, width = depth.shape[-2:]
        shape = (*self.source_indices.shape, *depth.shape[1:])
        rays = self.reprojection[..., :3] @ compute_uv_grid(height, width, depth)
        flat_depth = depth.reshape(len(self), 1, 1, -1, height * width)
        x, y, z = torch.addcmul(self.reprojection[..., 3, None, None], rays[..., None, :], flat_depth).unbind(2)
        mask, z = compute_frustum_mask(x, y, z), z.clamp_min(MIN_SOURCE_DEPTH)
        uv = torch.stack([x / z, y / z], -1).flatten(2, 3)
        if self.invalid_fraction is not None:
            invalid_fraction = sample_images(self.gather_sources(self.invalid_fraction), uv)
            mask &= invalid_fraction.view_as(mask) < MAX_INVALID_FRACTION
        values = sample_images(self.gather_sources(maps), uv).unflatten(-1, shape[2:])
        return WarpedSources(values, z.view(shape), mask.view(shape))


def compute_uv_grid(height: int, width: int, like: Tensor) -> Float[Tensor, "3 pixel"]:
    """Return homogeneous pixel centers as fractions of the width and height, row by row."""
    x, y, one = compute_pixel_centers(height, width, like)
    return torch.stack([x / width, y / height, one])


@attrs.define(eq=False)
class ChunkRunner:
    """Runs stages over a graph, `chunk_size` reference images at a time, which bounds the working memory.

    `on_progress` receives the number of images in each finished chunk.
    """

    chunk_size: int | None = None
    on_progress: Callable[[int], object] | None = None

    def run_stage[Outputs: tuple[Any, ...]](
        self, graph: ViewGraph, stage: Callable[[ViewGraph], Outputs]
    ) -> Outputs:
        """Concatenate the named tuples that `stage` returns. Each field is None or has the `image` axis first."""
        chunk_size = self.chunk_size or len(graph)
        joined: Outputs | None = None
        for start in range(0, len(graph), chunk_size):
            chunk = graph if chunk_size >= len(graph) else graph.select_chunk(slice(start, start + chunk_size))
            outputs = stage(chunk)
            if chunk is graph:
                joined = outputs
            else:
                if joined is None:
                    empty = [
                        None if value is None else value.new_empty(len(graph), *value.shape[1:])
                        for value in outputs
                    ]
                    joined = cast(Any, type(outputs))(*empty)
                for destination, value in zip(joined, outputs, strict=True):
                    if value is not None:
                        destination[chunk.indices] = value
            if self.on_progress:
                self.on_progress(len(chunk))
        assert joined is not None
        return joined
