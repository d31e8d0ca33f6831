"""Method D: a curriculum on the temporal gap to the context, with oversampled revisits."""

from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np
from attrs.validators import ge, gt, le, lt

from core.extension import ContextSampler
from core.plugin import hookimpl
from core.records import Cameras
from core.retrieval import TYPICAL_DEPTH, add_by_overlap, fill_by_recency, find_revisits


@attrs.frozen(kw_only=True)
class CurriculumConfig:
    """A gap is the number of frames from the latest eligible context frame to the first target."""

    select: Literal["recency", "overlap"] = "recency"
    # The maximum gap grows linearly from `first_gap` to `last_gap` over the fraction `ramp` of training.
    first_gap: int = attrs.field(default=1, validator=ge(1))
    last_gap: int = attrs.field(default=80, validator=ge(1))
    ramp: float = attrs.field(default=0.5, validator=[gt(0), le(1)])
    # The probability p of skipping a window with no revisit, which multiplies the odds of revisits by 1 / (1 - p).
    skip_unvisited: float = attrs.field(default=0.5, validator=[ge(0), lt(1)])
    # A revisit is a target within this distance (in pose units) and angle of a frame at least this much older.
    revisit_distance: float = attrs.field(default=0.5, validator=ge(0))
    revisit_degrees: float = attrs.field(default=10.0, validator=[ge(0), le(180)])
    revisit_age: int = attrs.field(default=80, validator=ge(1))
    typical_depth: float = attrs.field(default=TYPICAL_DEPTH, validator=gt(0))


class Curriculum(ContextSampler):
    """Selects earlier frames by recency or overlap, with a growing gap and oversampled revisits."""

    name = "curriculum"
    Config = CurriculumConfig

    def choose(
        self, cameras: Cameras, targets: Sequence[int], count: int, progress: float, random: np.random.Generator
    ) -> list[int] | None:
        """Return sorted frame indices, which include a revisited frame if any, and repeat if too few exist."""
        config, first_target = self.config, min(targets)
        if first_target == 0:
            return None
        max_gap = round(np.interp(progress, (0, config.ramp), (config.first_gap, config.last_gap)))
        gap = int(random.integers(1, max(1, min(max_gap, first_target - count + 1)) + 1))
        target_cameras, past_cameras = cameras.select(targets), cameras.select(range(first_target - gap + 1))

        revisits = find_revisits(
            target_cameras, past_cameras, distance=config.revisit_distance, degrees=config.revisit_degrees
        )
        anchor_indices = (
            revisits[0].any(0)[: max(0, first_target - config.revisit_age + 1)].nonzero().flatten().tolist()
        )
        if not anchor_indices and random.random() < config.skip_unvisited:
            return None
        selected = [int(random.choice(anchor_indices))] if anchor_indices else []
        if config.select == "overlap":
            selected = add_by_overlap(selected, target_cameras, past_cameras, count, config.typical_depth)
        return fill_by_recency(selected, past_cameras.count, count)


@hookimpl
def scene_state_samplers() -> list[type[ContextSampler]]:
    """Register the sampler."""
    return [Curriculum]
