"""Renders every measurement of a set of Gaussians, four channels at a time."""

from collections.abc import Callable, Mapping

import attrs
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.geometry.quaternions import quaternion_to_matrix
from core.states.gaussian.layout import EXTENT, FEATURES, INVERSE_DEPTH, Gaussians
from core.states.gaussian.projection import PackedCamera, Parameters, project_gaussians
from core.states.gaussian.rasterization import build_tile_lists, rasterize

# The weight of the default depth. It decides only where no surface Gaussian reaches a pixel.
DEFAULT_DEPTH_WEIGHT = 1e-6

# Returns the values of some channels for the surface Gaussians at the given indices.
FieldReader = Callable[[Tensor], Float[Tensor, "channel gaussian"]]


@attrs.frozen(eq=False)
class Layers:
    """The parameters of the surface and of the backdrop behind it, and the depth of a pixel without a surface."""

    surface: Parameters
    backdrop: Parameters
    default_depth: float


def render_gaussians(
    layers: Layers, camera: PackedCamera, size: tuple[int, int], fields: Mapping[str, FieldReader]
) -> dict[str, Float[Tensor, "channel pixel"]]:
    """Return the RGB, depth and opacity of one image of `size`, and the composite of each of `fields`.

    Depth is the reciprocal of the mean inverse depth, which a distant surface cannot dominate at an edge.
    """
    projections = project_gaussians(layers.surface, camera)
    if fields:
        visible_indices = (projections[:, EXTENT] > 0).nonzero()[:, 0]
        indices = visible_indices if len(visible_indices) else visible_indices.new_zeros(1)
        projections = projections[indices]
    tiles = build_tile_lists(projections, *size)
    rgb, inverse_depth, alpha = rasterize(projections, tiles, *size).flatten(1).split([3, 1, 1])
    if len(layers.backdrop):
        backdrop = project_gaussians(layers.backdrop, camera)
        rgb = rgb + (1 - alpha) * rasterize(backdrop, build_tile_lists(backdrop, *size), *size)[:3].flatten(1)
    coverage = alpha + DEFAULT_DEPTH_WEIGHT
    depth = coverage / (inverse_depth + DEFAULT_DEPTH_WEIGHT / layers.default_depth)
    images = {"rgb": rgb.clamp(max=1), "depth": depth, "opacity": alpha}
    if not fields:
        return images

    values = [read(indices) for read in fields.values()] + [projections[None, :, INVERSE_DEPTH].square()]
    channels, composites = torch.cat(values), []
    for group in functional.pad(channels, (0, 0, 0, -len(channels) % 4)).split(4):
        # Most views of a large capture have no provenance in any one image.
        if group.requires_grad or group.any():
            composites.append(rasterize(torch.cat([projections[:, :FEATURES], group.T], 1), tiles, *size)[:4])
        else:
            composites.append(rgb.new_zeros(4, *size))
    *parts, mean_square = torch.cat(composites).flatten(1)[: len(channels)].split([len(field) for field in values])
    images |= dict(zip(fields, parts, strict=True))
    if "uncertainty" in images:
        relative_variance = (mean_square / coverage * depth.square() - 1).clamp(0, 1).detach()
        mean = images["uncertainty"] / coverage + (1 - alpha).square()
        images["uncertainty"] = (mean.square() + relative_variance).sqrt()
    return images


def compute_normals(gaussians: Gaussians, viewpoint: Float[Tensor, " 3"]) -> Float[Tensor, "3 gaussian"]:
    """Return the shortest axis of each of `gaussians`, on the side that faces `viewpoint`."""
    shortest_axis = gaussians.log_scale.min(0).indices[:, None, None]
    normals = quaternion_to_matrix(gaussians.quaternion.T).take_along_dim(shortest_axis, 2)[..., 0].T
    return normals * ((viewpoint[:, None] - gaussians.position) * normals).sum(0).sign()
