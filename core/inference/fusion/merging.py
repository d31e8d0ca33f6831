"""Finds the pixels of a view that the surfels of earlier views do not yet reproduce."""

from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from core.kernels import SIMD_WIDTH
from core.states.surfel.accumulation import accumulate_surfels
from core.states.surfel.angle_limits import compute_angle_limits
from core.states.surfel.projection import LOG_DEPTH_RANGE, Blending, SurfelCamera, Surfels
from core.states.surfel.renderer import MIN_WEIGHT, SAMPLE_COUNT

# A pixel is always kept if its coverage is lower, or if what covers it lies behind it by this log depth plus
# this many times its uncertainty.
MIN_COVERAGE, MAX_DEPTH_EXCESS, UNCERTAINTY_MARGIN = 0.5, 0.25, 3.0
# Otherwise it is a duplicate if earlier surfels have this fraction of the weight that its own would have, which
# means that they were seen from nearly the same direction and in as much detail,
MAX_WEIGHT_RATIO = 0.6
# or if the RMS color error of its square block is below this.
BLOCK_SIZE, MIN_COLOR_ERROR = 8, 0.006
# A surface with less than this fraction of that weight could be outweighed by what later views see behind it, so
# it counts as having this much further error.
WEAK_RATIO, WEAK_ERROR = 0.01, 0.04


class SurfelBuffer:
    """The geometry and color of the surfels that have been kept, in arrays that grow geometrically."""

    def __init__(self, blending: Blending, like: Tensor) -> None:
        self.count, self._blending, self._fields = 0, blending, self._allocate(like, SIMD_WIDTH)

    def append(self, surfels: Surfels, color: Float[Tensor, "3 surfel"]) -> None:
        """Add `surfels` with their `color`."""
        stop = self.count + color.shape[1]
        if stop > self._fields[0].shape[1]:
            old_fields, self._fields = self._fields, self._allocate(color, 3 * stop // 2)
            for new, old in zip(self._fields, old_fields, strict=True):
                new[..., : self.count] = old[..., : self.count]
        for field, values in zip(self._fields, (*surfels, color), strict=True):
            field[..., self.count : stop] = values
        self.count = stop

    def find_novel_pixels(
        self,
        camera: SurfelCamera,
        color: Float[Tensor, "3 height width"],
        depth: Float[Tensor, "height width"],
        uncertainty: Float[Tensor, "height width"],
        max_fraction: float,
    ) -> Bool[Tensor, "height width"]:
        """Mark the pixels of a view with this `color`, `depth` and `uncertainty` that are no duplicates.

        Beyond `max_fraction` of the view, only uncovered pixels are marked. The blocks with most error come first.
        """
        surfels, stride, blending = Surfels(*self._fields[:-1]), self.count // SAMPLE_COUNT | 1, self._blending
        sample, reference_depth = surfels.select(slice(0, self.count, stride)), depth.log().mean().exp()
        limits = compute_angle_limits(sample, stride, camera, blending.layer_count)
        sums = accumulate_surfels(surfels, self._fields[-1], camera, reference_depth, blending, limits)
        color_sum, log_depth_sum, _, weight, coverage = sums.view(-1, *depth.shape).split([3, 1, 1, 1, 1])
        weight, log_depth = weight.clamp_min(MIN_WEIGHT), (depth / reference_depth).log()
        max_log_depth = log_depth + MAX_DEPTH_EXCESS + UNCERTAINTY_MARGIN * uncertainty
        uncovered_mask = (coverage < MIN_COVERAGE) | (log_depth_sum / weight > max_log_depth)

        own_weight = (-blending.depth_power * log_depth.clamp(-LOG_DEPTH_RANGE, LOG_DEPTH_RANGE)).exp()
        candidate_mask = (weight < MAX_WEIGHT_RATIO * own_weight) & ~uncovered_mask
        error = (color_sum / weight - color).square().mean(0) + WEAK_ERROR**2 * (weight < WEAK_RATIO * own_weight)
        error = functional.avg_pool2d(error * candidate_mask, BLOCK_SIZE, ceil_mode=True)[0]
        fraction = min(max(max_fraction - float(uncovered_mask.float().mean()), 0), 1)
        block_mask = error >= error.quantile(1 - fraction).clamp_min(MIN_COLOR_ERROR**2)
        pixel_mask = block_mask.repeat_interleave(BLOCK_SIZE, 0).repeat_interleave(BLOCK_SIZE, 1)
        return ((pixel_mask[: len(depth), : depth.shape[1]] & candidate_mask) | uncovered_mask)[0]

    @staticmethod
    def _allocate(like: Tensor, capacity: int) -> list[Tensor]:
        fields = [like.new_zeros(*shape, capacity) for shape in ((3,), (3,), (3,), (), (), (), (3,))]
        # A surfel that reaches the camera's plane is culled, so unused slots cost almost nothing.
        fields[Surfels._fields.index("radius")].fill_(1e30)
        return fields
