"""Renders surfels with a soft depth test, which needs no sorting and averages the views that saw one surface."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry.inpainting import fill_holes
from core.geometry.resizing import compute_size_with_area
from core.geometry.sampling import sample_images
from core.states.surfel.accumulation import accumulate_surfels
from core.states.surfel.angle_limits import compute_angle_limits
from core.states.surfel.projection import Blending, SurfelCamera, Surfels, accumulate_surfels_reference
from core.states.surfel.sparse_provenance import ProvenanceGroup

# The weight of the uniform background that lies behind everything.
BACKGROUND_WEIGHT = 1e-5
# Without a backdrop, gaps are filled from a rendering of about this many pixels.
FILL_PIXELS = 64 * 48
# That rendering takes over as the coverage of a pixel falls below this.
MIN_COVERAGE = 0.02
# The gap filling and the angle limits read a sample of about this many surfels.
SAMPLE_COUNT = 2**16
MIN_WEIGHT = 1e-36

Fields = Mapping[str, Float[Tensor, "_ surfel"]]


class Layer(NamedTuple):
    """Surfels and the fields to render, by measurement."""

    surfels: Surfels
    fields: Fields

    def select(self, indices: Tensor | slice) -> "Layer":
        """Keep the surfels at `indices`."""
        return Layer(self.surfels.select(indices), {name: field[:, indices] for name, field in self.fields.items()})

    def stack_fields(self) -> Float[Tensor, "channel surfel"]:
        """Concatenate the fields, without a copy if there is only one."""
        first, *others = self.fields.values() or [self.surfels.position[:0]]
        return torch.cat([first, *others]) if others else first


@attrs.frozen(eq=False)
class Layers:
    """The surface, and the backdrop if there is one. `sample` holds every `stride`th surfel of the surface."""

    surface: Layer
    backdrop: Layer | None
    sample: Layer
    stride: int

    @classmethod
    def split(cls, layer: Layer, backdrop_count: int) -> Self:
        """Take the last `backdrop_count` surfels of `layer` as the backdrop."""
        count = len(layer.surfels.radius) - backdrop_count
        backdrop = layer.select(slice(count, None)) if backdrop_count else None
        # An odd stride does not alias with the rows of the source images.
        stride = count // SAMPLE_COUNT | 1
        return cls(layer.select(slice(count)), backdrop, layer.select(slice(0, count, stride)), stride)


def render_surfels(
    layers: Layers, camera: SurfelCamera, blending: Blending, provenance_groups: Sequence[ProvenanceGroup] = ()
) -> dict[str, Float[Tensor, "channel pixel"]]:
    """Return the blended fields, the depth and the opacity of one view, and any sparse provenance."""
    surface, backdrop, sample, stride = layers.surface, layers.backdrop, layers.sample, layers.stride
    if backdrop is None:
        sample = sample._replace(surfels=Surfels(*map(Tensor.contiguous, sample.surfels)))
    with torch.no_grad():
        offset = (backdrop or sample).surfels.position - camera.position[:, None]
        reference_depth = offset.square().sum(0).clamp_min(1e-12).sqrt().log().mean().exp()
    limits = (
        compute_angle_limits(sample.surfels, stride, camera, blending.layer_count) if blending.layer_count else None
    )
    sums = accumulate_surfels(surface.surfels, surface.stack_fields(), camera, reference_depth, blending, limits)
    weight, coverage = sums[-2].clamp_min(MIN_WEIGHT), sums[-1]
    front = sums[:-2] / weight
    gap = (1 - coverage).clamp_min(0).square()

    if backdrop:
        # The backdrop ignores depth, since what a gap reveals is usually the farthest surface nearby.
        pixel_mask = (gap > 0).view(camera.height, camera.width)
        sums = accumulate_surfels_reference(
            backdrop.surfels, backdrop.stack_fields(), camera, reference_depth, None, pixel_mask=pixel_mask
        )
        behind = (sums[:-2] + BACKGROUND_WEIGHT * _get_background(backdrop)) / (sums[-2] + BACKGROUND_WEIGHT)
        fill = gap
    else:
        behind = _render_gap_fill(sample, camera, reference_depth, blending)
        fill = (1 - coverage / MIN_COVERAGE).clamp_min(0)

    *parts, log_depth, mean_square = torch.lerp(front, behind, fill).split(
        [*map(len, surface.fields.values()), 1, 1]
    )
    images = dict(zip(surface.fields, parts, strict=True))
    if provenance_groups:
        totals = (
            accumulate_surfels(group.surfels, group.provenance, camera, reference_depth, blending, limits)
            for group in provenance_groups
        )
        images["provenance"] = torch.cat([total[:-4] for total in totals]).mul_((1 - fill) / weight)
    if "uncertainty" in images:
        variance = (mean_square - log_depth.square()).clamp_min(0).detach()
        images["uncertainty"] = (images["uncertainty"].square() + variance).sqrt()
    return images | {"depth": reference_depth * log_depth.exp(), "opacity": 1 - gap[None]}


def _get_background(layer: Layer) -> Float[Tensor, "channel 1"]:
    """Return the mean color of `layer` at the reference depth, with an uncertainty of 1 and no evidence."""
    values = [
        field.mean(1) if name == "rgb" else torch.full_like(field[:, 0], name == "uncertainty")
        for name, field in layer.fields.items()
    ]
    return torch.cat([*values, layer.surfels.radius.new_zeros(2)])[:, None]


def _render_gap_fill(
    layer: Layer, camera: SurfelCamera, reference_depth: Float[Tensor, ""], blending: Blending
) -> Float[Tensor, "channel pixel"]:
    """Return color and depth that are inpainted from a small rendering of the full image, whatever the tile."""
    left, top, right, bottom = camera.bounds
    height, width = compute_size_with_area(bottom - top, right - left, FILL_PIXELS)
    x_row, y_row, z_row = camera.matrix
    rows = [(x_row - left * z_row) * width / (right - left), (y_row - top * z_row) * height / (bottom - top), z_row]
    small_camera = SurfelCamera(torch.stack(rows), camera.position, height, width, (0, 0, width, height))
    sums = accumulate_surfels(layer.surfels, layer.stack_fields(), small_camera, reference_depth, blending)
    background = _get_background(layer)
    filled = fill_holes(
        (sums[:-2] / sums[-2].clamp_min(MIN_WEIGHT)).view(-1, height, width),
        (sums[-1] / MIN_COVERAGE).clamp(max=1).view(height, width),
        background[:, 0],
    )
    u = (torch.arange(camera.width, device=sums.device) + 0.5 - left) / (right - left)
    v = (torch.arange(camera.height, device=sums.device) + 0.5 - top) / (bottom - top)
    uv = torch.stack(torch.meshgrid(u, v, indexing="xy"), -1).view(1, 1, -1, 2)
    parts, start = [], 0
    for name, count in [*((name, len(field)) for name, field in layer.fields.items()), ("depth", 2)]:
        channels, start = slice(start, start + count), start + count
        is_inpainted = name in ("rgb", "depth")
        parts.append(
            sample_images(filled[None, None, channels], uv)[0, 0]
            if is_inpainted
            else background[channels].expand(-1, uv.shape[2])
        )
    return torch.cat(parts)
