"""Projects surfels to weighted ellipses and sums their features over an image: the differentiable reference."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.records import Cameras
from core.states.surfel.splatting import splat

# Surfels of this radius, in pixels of their source view, blend about as bilinear interpolation does.
PIXEL_RADIUS = 1.2
# A surfel is not stretched further than a plane at this cosine to its source ray would be.
MIN_INCIDENCE_COSINE = 0.2
# Log depths beyond this distance from the reference depth have equal weight, so that weights fit float32.
LOG_DEPTH_RANGE = 4.0
# Added to every ellipse's squared radius, in pixels, so that none falls between pixel centers.
LOW_PASS_VARIANCE = 0.3
# A surfel's depth uncertainty stretches it along its source ray, by at most this fraction of the image's width.
MAX_STRETCH = 0.08
# The projection is linearized at most this fraction of the image's size outside it.
JACOBIAN_MARGIN = 0.3


class Surfels(NamedTuple):
    """The geometry of the surfels of one batch item, as `SurfelState` defines it."""

    position: Float[Tensor, "3 surfel"]
    sight: Float[Tensor, "3 surfel"]
    normal: Float[Tensor, "3 surfel"]
    radius: Float[Tensor, " surfel"]
    uncertainty: Float[Tensor, " surfel"]
    density_logits: Float[Tensor, " surfel"]

    def select(self, indices: Tensor | slice) -> Self:
        """Keep the surfels at `indices`."""
        return type(self)(*(field[..., indices] for field in self))


class Blending(NamedTuple):
    """A surfel's weight is its density, over its area on screen, times two powers.

    They are depth ** -`depth_power`, and (1 + (angle / `angle_scale`) ** 2) ** (-`angle_power` / 2) for the angle
    between the ray and the surfel's source ray. `stretch` scales the effect of its uncertainty. A positive
    `layer_count` leaves out the surfels beyond the angle within which a part of the image is covered that often.
    """

    depth_power: int
    angle_power: int
    angle_scale: float
    stretch: float
    layer_count: float


class SurfelCamera(NamedTuple):
    """One view: the matrix from an offset to a homogeneous pixel, its center, size and full image's edges."""

    matrix: Float[Tensor, "3 3"]
    position: Float[Tensor, " 3"]
    height: int
    width: int
    bounds: tuple[int, int, int, int]

    @classmethod
    def from_cameras(cls, cameras: Cameras, batch_index: int, view_index: int) -> Self:
        """Select one of `cameras`."""
        view = (batch_index, view_index)
        matrix = cameras.intrinsics[view] @ cameras.rotation[view].T
        return cls(matrix, cameras.position[view], cameras.height, cameras.width, cameras.full_image_bounds)

    def get_jacobian_limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """Return the ranges of x and y within which the projection is linearized."""
        left, top, right, bottom = self.bounds
        x_margin, y_margin = JACOBIAN_MARGIN * (right - left), JACOBIAN_MARGIN * (bottom - top)
        return (left - x_margin, right + x_margin), (top - y_margin, bottom + y_margin)

    def locate_cells(
        self, x: Float[Tensor, " point"], y: Float[Tensor, " point"], shape: Sequence[int]
    ) -> tuple[Int[Tensor, " point"], Bool[Tensor, " point"]]:
        """Return the nearest cell of a grid of `shape` over the full image, and whether each point is inside it."""
        left, top, right, bottom = self.bounds
        column, row = (x - left) * (shape[1] / (right - left)), (y - top) * (shape[0] / (bottom - top))
        inside_mask = (column >= 0) & (column < shape[1]) & (row >= 0) & (row < shape[0])
        column, row = (
            values.nan_to_num().clamp(0, size - 1).long()
            for values, size in zip((column, row), shape[::-1], strict=True)
        )
        return row * shape[1] + column, inside_mask

    def get_max_stretch(self) -> float:
        """Return `MAX_STRETCH` in pixels."""
        return MAX_STRETCH * (self.bounds[2] - self.bounds[0])


def compute_squared_angles(surfels: Surfels, offset: Float[Tensor, "3 surfel"]) -> Float[Tensor, " surfel"]:
    """Return the squared chord between each surfel's source ray and the direction of its `offset` from a camera."""
    return (offset * offset.square().sum(0).clamp_min(1e-12).rsqrt() - surfels.sight).square().sum(0)


def accumulate_surfels_reference(
    surfels: Surfels,
    features: Float[Tensor, "channel surfel"],
    camera: SurfelCamera,
    reference_depth: Float[Tensor, ""],
    blending: Blending | None,
    angle_limits: Float[Tensor, "row column"] | None = None,
    pixel_mask: Bool[Tensor, "height width"] | None = None,
) -> Float[Tensor, "total pixel"]:
    """Return the weighted sums of `features`, log(depth / `reference_depth`), its square and 1, then the coverage.

    Without `blending`, the weight is the density alone. A surfel whose squared angle exceeds its cell's
    `angle_limits` is left out. Only the pixels of `pixel_mask` are computed.
    """
    offset = surfels.position - camera.position[:, None]
    ellipses, depth, opacity_compensation = _project(surfels, offset, camera, blending.stretch if blending else 0)
    log_depth, density = (depth / reference_depth).log(), surfels.density_logits.exp() * opacity_compensation
    weight = density
    if blending:
        with torch.no_grad():
            squared_angle = compute_squared_angles(surfels, offset)
            inverse_area = (ellipses[:, 2] * ellipses[:, 4] - ellipses[:, 3].square()).clamp_min(1e-12).sqrt()
            view_weight = inverse_area * (1 + squared_angle / blending.angle_scale**2) ** (
                -blending.angle_power / 2
            )
        if angle_limits is not None:
            cell_indices, _ = camera.locate_cells(
                ellipses[:, 0].detach(), ellipses[:, 1].detach(), angle_limits.shape
            )
            density = density * (squared_angle < angle_limits.flatten()[cell_indices])
        depth_weight = (-blending.depth_power * log_depth.clamp(-LOG_DEPTH_RANGE, LOG_DEPTH_RANGE)).exp()
        weight = density * (depth_weight * view_weight)
    values = torch.cat([features, log_depth[None], log_depth[None].square()])
    if pixel_mask is None:
        pixel_mask = offset.new_ones(camera.height, camera.width, dtype=torch.bool)
    return splat(ellipses, torch.cat([values * weight, weight[None], density[None]]).T, pixel_mask).flatten(0, 1).T


def _project(
    surfels: Surfels, offset: Float[Tensor, "3 surfel"], camera: SurfelCamera, stretch: float
) -> tuple[Float[Tensor, "surfel 5"], Float[Tensor, " surfel"], Float[Tensor, " surfel"]]:
    """Return each surfel's ellipse, its positive depth, and the factor that keeps its coverage when stretched.

    A surfel that touches the camera's plane is moved off screen.
    """
    x, y, depth = camera.matrix @ offset
    front_mask = depth > surfels.radius + 1e-6
    depth = depth.where(front_mask, 1)
    x, y = (x / depth).where(front_mask, -1e9), y / depth
    with torch.no_grad():
        tilt = surfels.normal / (surfels.normal * surfels.sight).sum(0).clamp(max=-MIN_INCIDENCE_COSINE)
        rows, ray_slopes = [], []
        for axis, (center, limits) in enumerate(zip((x, y), camera.get_jacobian_limits(), strict=True)):
            jacobian = camera.matrix[axis, :, None] - center.clamp(*limits) * camera.matrix[2, :, None]
            ray_slopes.append((jacobian * surfels.sight).sum(0))
            rows.append(jacobian - ray_slopes[-1] * tilt)
        shape = [(rows[first] * rows[second]).sum(0) for first, second in ((0, 0), (0, 1), (1, 1))]
        extension = torch.stack(ray_slopes) * (surfels.uncertainty * stretch)
        dx, dy = extension * (1 + extension.square().sum(0) / camera.get_max_stretch() ** 2).rsqrt()
    scale = (surfels.radius / depth).square()
    xx, xy, yy = shape[0] * scale + LOW_PASS_VARIANCE, shape[1] * scale, shape[2] * scale + LOW_PASS_VARIANCE
    determinant = (xx * yy - xy * xy).clamp_min(LOW_PASS_VARIANCE**2)
    xx, xy, yy = xx + dx * dx, xy + dx * dy, yy + dy * dy
    inverse = 1 / (xx * yy - xy * xy).clamp_min(LOW_PASS_VARIANCE**2)
    return torch.stack([x, y, yy * inverse, -xy * inverse, xx * inverse], 1), depth, (determinant * inverse).sqrt()
