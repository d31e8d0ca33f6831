"""The images at their working sizes, prepared for matching. Nothing here is learned."""

import math
from functools import cached_property
from typing import NamedTuple, Self

import attrs
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.devices import get_cached_constant
from core.geometry import compute_size_with_area, resize_images
from core.precision import full_precision
from plugins.evidence_fine.cost_volume import halve_resolution, soft_clip
from plugins.evidence_fine.edge_aware_filter import EdgeCosts, Values, apply_edge_aware_filter, compute_color_edges
from plugins.evidence_fine.matching import compute_gray_statistics, compute_matching_cost
from plugins.evidence_fine.view_graph import MAX_INVALID_FRACTION, Maps, ViewGraph, compute_uv_grid

Size = tuple[int, int]

# Without the cascade, the last refinement runs at the input size, up to this multiple of `image_pixels`.
MAX_REFINEMENT_SCALE = 2
# The cascade adds a pyramid level when the sweep would exceed this multiple of `image_pixels`.
MAX_SWEEP_SCALE = 3.1
# The edge-aware filter's cost of a unit change of color, and of crossing the width of a uniform image.
COLOR_EDGE_COST, DISTANCE_COST = 8.0, 6.0
IMAGE_FEATURE_COUNT = 7


class WorkingSizes(NamedTuple):
    """The sizes of the plane sweep (`full` and `half`), of the last refinements, and of the depth maps."""

    half: Size
    full: Size
    refinements: tuple[Size, ...]
    output: Size

    @classmethod
    def for_single_scale(cls, height: int, width: int, sweep_pixels: int) -> Self:
        """Sweep about `sweep_pixels` pixels, whatever the input size."""
        rows, columns = compute_size_with_area(height, width, sweep_pixels // 16)
        output = full = (4 * rows, 4 * columns)
        if height * width > math.prod(full):
            output = compute_size_with_area(height, width, min(height * width, MAX_REFINEMENT_SCALE * sweep_pixels))
        return cls((2 * rows, 2 * columns), full, (output,), output)

    @classmethod
    def for_cascade(cls, height: int, width: int, sweep_pixels: int) -> Self:
        """Double the size from a sweep of about `sweep_pixels` pixels up to the input size, at least once."""
        pixels = max(height * width, 4 * sweep_pixels)
        count = max(1, math.ceil(math.log(pixels / (MAX_SWEEP_SCALE * sweep_pixels), 4)))
        rows, columns = compute_size_with_area(height, width, pixels // (16 * 4**count))
        half, *refinements, output = ((rows << shift, columns << shift) for shift in range(1, count + 3))
        return cls(half, refinements[0], tuple(refinements), output)


@attrs.frozen(eq=False)
class PyramidLevel:
    """The reference images of `graph` at one size.

    A pixel at planar depth z projects to the homogeneous pixel `rays * z + offsets` of a source.
    `source_pixels` holds RGB and the invalid fraction.
    """

    graph: ViewGraph
    images: Float[Tensor, "image 3 height width"]
    mean_color: Float[Tensor, "image 3 1 1"]
    valid_weight: Maps | None
    source_pixels: Float[Tensor, "image source height width 4"]
    rays: Float[Tensor, "image source 3 pixel"]
    offsets: Float[Tensor, "image source 3"]

    @property
    def size(self) -> Size:
        """The height and width."""
        return self.images.shape[-2], self.images.shape[-1]

    @cached_property
    def color_edges(self) -> EdgeCosts:
        """The color distance of each pixel from its upper and left neighbors."""
        return compute_color_edges(self.images)

    @cached_property
    def gray_statistics(self) -> Float[Tensor, "image 3 height width"]:
        """The reference side of the normalized cross-correlation."""
        return compute_gray_statistics(self.images)

    @cached_property
    @full_precision
    def image_features(self) -> Float[Tensor, "image 7 height width"]:
        """Centered color, brightness gradients, and each ray's direction in its camera."""
        gradients = torch.stack(torch.gradient(self.images.mean(1), dim=(-2, -1)), 1)
        directions = self.graph.inverse_intrinsics[:, :2] @ compute_uv_grid(*self.size, gradients)
        color = self.images - self.mean_color
        return torch.cat([4 * color, soft_clip(50 * gradients), 2 * directions.view_as(gradients)], 1)

    def match(
        self, depths: Float[Tensor, "image hypothesis #height #width"], *, halve: bool = False
    ) -> tuple[
        Float[Tensor, "image source hypothesis rows columns"], Float[Tensor, "image source hypothesis rows columns"]
    ]:
        """Return each source's cost at planar `depths`, and 1 where it sees them. `halve` halves the resolution."""
        inputs = (self.images, self.gray_statistics, self.source_pixels, self.rays, self.offsets, depths)
        costs, masks = [], []
        # One image at a time stays in a CPU's cache.
        for chunk in zip(*(values.split(1 if depths.is_cpu else len(depths)) for values in inputs), strict=True):
            cost, mask = compute_matching_cost(*chunk)
            costs.append(halve_resolution(cost) if halve else cost)
            masks.append(mask[..., ::2, ::2] if halve else mask)
        cost, mask = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in (costs, masks))
        if self.valid_weight is not None:
            mask = mask * self.valid_weight[:, None, None, :: 1 + halve, :: 1 + halve]
        return cost, mask

    def average_within_edges(self, values: Values) -> Values:
        """Average `values` over the pixels around each one that no color edge separates from it."""
        edge_costs = COLOR_EDGE_COST * self.color_edges + DISTANCE_COST / self.size[1]
        sums = apply_edge_aware_filter(torch.cat([values, torch.ones_like(values[..., :1])], -1), edge_costs)
        return sums[..., :-1] / sums[..., -1:]


class ImagePyramid:
    """Resizes a set of images on demand, once for each size."""

    def __init__(self, images: Float[Tensor, "all_images 3 height width"]) -> None:
        self._images = images
        self._resized: dict[Size, tuple[Tensor, Tensor]] = {}
        self._levels: dict[Size, PyramidLevel] = {}

    def get_images(self, size: Size) -> Float[Tensor, "all_images 3 height width"]:
        """Return every image at `size`."""
        if size not in self._resized:
            images = full_precision(resize_images)(self._images[None], *size)[0].contiguous()
            self._resized[size] = images, images.mean((2, 3), keepdim=True)
        return self._resized[size][0]

    @full_precision
    def get_level(self, graph: ViewGraph, size: Size) -> PyramidLevel:
        """Return the reference images of `graph` at `size`. The last level of each size is cached."""
        if size in self._levels and self._levels[size].graph is graph:
            return self._levels[size]
        images, (height, width) = self.get_images(size), size
        source_pixels = functional.pad(graph.gather_sources(images).movedim(2, -1), (0, 1))
        valid_weight = None
        if graph.invalid_fraction is not None:
            source_pixels[..., 3] = resize_images(graph.gather_sources(graph.invalid_fraction), *size)[:, :, 0]
            invalid_fraction = resize_images(graph.invalid_fraction[None, graph.indices], *size)[0, :, 0]
            valid_weight = (invalid_fraction < MAX_INVALID_FRACTION).float()
        matrices = graph.reprojection * get_cached_constant((width, height, 1), images)[:, None]
        self._levels[size] = PyramidLevel(
            graph,
            images[graph.indices],
            self._resized[size][1][graph.exposure_group_indices].mean(1),
            valid_weight,
            source_pixels,
            matrices[..., :3] @ compute_uv_grid(height, width, images),
            matrices[..., 3],
        )
        return self._levels[size]


def resize_maps(maps: Float[Tensor, "*image old_height old_width"], size: tuple[int, ...]) -> Tensor:
    """Upsample single-channel maps bilinearly."""
    if maps.shape[-2:] == size:
        return maps
    resized = functional.interpolate(maps.reshape(-1, 1, *maps.shape[-2:]), size, mode="bilinear")
    return resized.view(*maps.shape[:-2], *size)
