"""The adapter for representations, which are checked on the state that their `build_example` returns."""

from typing import NamedTuple

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from contracts.outcomes import CannotRun, require
from contracts.samples import Case, sample_views
from core.geometry import get_valid_depth, project, unproject
from core.records import Cameras, LabelledViews, SceneState, Volume
from core.registry import Registry

CONTEXT_VIEW_COUNT, TARGET_VIEW_COUNT = 3, 2
VOXEL_SIZE, GRID_SHAPE = 0.15, (40, 34, 20)


class Example(NamedTuple):
    """A state of the sample wall, and other views of it. Their mask marks what the first context view sees."""

    state: SceneState
    target: LabelledViews

    @property
    def cameras(self) -> Cameras:
        """The target cameras."""
        return self.target.views.cameras

    def get_surface_points(self, depth_scale: float = 1) -> Float[Tensor, "1 point 3"]:
        """Return the world points of the masked target pixels, at `depth_scale` times their true depth."""
        depth, valid_mask = get_valid_depth(self.target)
        return unproject(self.cameras, depth_scale * depth).movedim(2, -1)[valid_mask][None]


@attrs.frozen
class RepresentationAdapter:
    """A subclass of `SceneState`."""

    plugin: type[SceneState]
    registry: Registry

    def build_example(self, batch_size: int = 1) -> Example:
        """Build the example in a volume that is rotated, translated and scaled relative to the world."""
        views = sample_views(Case(batch=batch_size, height=27, width=35), CONTEXT_VIEW_COUNT + TARGET_VIEW_COUNT)
        context = views.map(lambda tensor: tensor[:, :CONTEXT_VIEW_COUNT])
        target = views.map(lambda tensor: tensor[:, CONTEXT_VIEW_COUNT:])
        state = self.plugin.build_example(context, _build_volume(batch_size))
        if state is None:
            raise CannotRun("it has no build_example")
        require(type(state) is self.plugin, f"build_example returned a {type(state).__name__}")

        depth, _ = get_valid_depth(target)
        points = unproject(target.views.cameras, depth).movedim(2, -1).flatten(1, 3)
        uv, _, _ = project(context.views.cameras.select([0]), points)
        mask = ((uv - 0.5).abs().amax(-1) < 0.45).view_as(depth)
        return Example(attrs.evolve(state, context_cameras=context.views.cameras), attrs.evolve(target, mask=mask))


def _build_volume(batch_size: int) -> Volume:
    twist = torch.tensor([[0, 0.5, 0.04], [0, 0, -0.03], [0, 0, 0]], dtype=torch.float64)
    rotation = (twist - twist.T).matrix_exp()
    corner = twist.new_tensor([0, 0, 2]) - rotation @ twist.new_tensor(GRID_SHAPE) * VOXEL_SIZE / 2
    voxel_size = twist.new_full((batch_size,), VOXEL_SIZE)
    return Volume(rotation.repeat(batch_size, 1, 1), corner.repeat(batch_size, 1), voxel_size, GRID_SHAPE)
