"""The default size and length of a refinement, and its progress through a budget."""

import math
import time
from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from core.devices import get_cached_constant
from core.geometry.projection import project
from core.inference.refinement.config import RefinementConfig
from core.inference.refinement.targets import TargetView
from core.states.gaussian.layout import CENTER, EXTENT
from core.states.gaussian.projection import Projections
from core.states.gaussian.rasterization_kernel import PATCH_SIZE

# A view should have about this many Gaussians in its frame for each pixel. More would cost steps, which gain more.
GAUSSIANS_PER_PIXEL = 0.55
# The Gaussians of a capture of up to this many views number at most this many times a view's pixels. The limit
# grows in proportion beyond that.
BASE_VIEW_COUNT, MAX_GAUSSIANS_PER_PIXEL = 64, 2.5
# The work of a step is the number of 4x4 patches that it rasterizes, plus these for each pixel and each Gaussian.
PIXEL_WORK, GAUSSIAN_WORK = 1.2, 0.8
# The default budget is this much work for each pixel of all views, within a minimum of work and a maximum of passes
# over the views.
WORK_PER_PIXEL, MIN_WORK, MAX_EPOCHS = 375, 2.3e9, 100
# The fraction of the surface in a frame is estimated from about this many points, in about this many views.
SAMPLE_COUNT, SAMPLE_VIEW_COUNT = 2048, 64
WORK_SAMPLE_STRIDE = 37


def estimate_framed_fraction(views: Sequence[TargetView], positions: Float[Tensor, "3 point"]) -> float:
    """Return the mean fraction of `positions` that one of `views` has in its frame."""
    sample = positions[:, :: positions.shape[1] // SAMPLE_COUNT + 1].T[None]
    sampled_views = views[:: len(views) // SAMPLE_VIEW_COUNT + 1]
    fractions = [float(project(view.cameras, sample).visible.float().mean()) for view in sampled_views]
    return max(sum(fractions) / len(fractions), 1 / len(views))


def compute_default_count(views: Sequence[TargetView], framed_fraction: float) -> int:
    """Return the number of Gaussians for `views`, each of which frames `framed_fraction` of the surface."""
    limit = MAX_GAUSSIANS_PER_PIXEL * max(1, len(views) / BASE_VIEW_COUNT)
    return round(views[0].valid_mask.numel() * min(GAUSSIANS_PER_PIXEL / framed_fraction, limit))


def estimate_step_work(projections: Projections, height: int, width: int) -> float:
    """Return the work of a step that rasterizes `projections` into an image of `height` x `width`."""
    sample = projections[::WORK_SAMPLE_STRIDE]
    center, extent = sample[:, CENTER : CENTER + 2], sample[:, EXTENT : EXTENT + 2]
    box = (center + extent).minimum(get_cached_constant((width, height), center)) - (center - extent).clamp_min(0)
    patch_count = WORK_SAMPLE_STRIDE * float(((box / PATCH_SIZE + 0.75).prod(1) * (extent[:, 0] > 0)).sum())
    return patch_count + PIXEL_WORK * height * width + GAUSSIAN_WORK * len(projections)


class Budget:
    """The steps, seconds and work that a refinement may spend. Unlike time, work repeats bit for bit."""

    def __init__(self, config: RefinementConfig, views: Sequence[TargetView]) -> None:
        self._max_steps = math.inf if config.steps is None else config.steps
        self._max_seconds, self._max_work = config.seconds or math.inf, math.inf
        if config.steps is None and config.seconds is None:
            self._max_steps = MAX_EPOCHS * len(views)
            self._max_work = max(MIN_WORK, WORK_PER_PIXEL * views[0].valid_mask.numel() * len(views))
        self.step_count, self._work, self._start = 0, 0.0, time.perf_counter()

    def record_step(self, work: float) -> None:
        """Count one step of this much `work`."""
        self.step_count, self._work = self.step_count + 1, self._work + work

    def compute_progress(self) -> float:
        """Return the largest fraction that is spent of any limit."""
        step_fraction = self.step_count / self._max_steps if self._max_steps else 1
        return max(
            step_fraction, self._work / self._max_work, (time.perf_counter() - self._start) / self._max_seconds
        )
