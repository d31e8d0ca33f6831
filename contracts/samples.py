"""Tiny seeded inputs: a textured wall seen by rotated cameras, with unequal axis sizes throughout."""

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.config import VolumeConfig
from core.geometry import compute_ray_directions, unproject
from core.randomness import fork_seeded_rng
from core.records import (
    MEASUREMENTS,
    AttentionRecord,
    Cameras,
    FeatureRecord,
    FlowRecord,
    LabelledViews,
    Record,
    StateEvidence,
    Views,
    Volume,
    Window,
)
from core.retrieval import grid_slots
from core.states import DenseState

FEATURE_COUNT = 64
# The world z coordinate of the wall.
WALL_Z = 2.5


@attrs.frozen
class Case:
    """The sizes of a sample."""

    batch: int = 2
    context_views: int = 3
    target_views: int = 2
    height: int = 15
    width: int = 21
    grid: tuple[int, int, int] = (7, 5, 6)
    seed: int = 0

    @property
    def volume(self) -> VolumeConfig:
        """A grid about as large as the sample scene."""
        return VolumeConfig(shape=self.grid, voxel_size=4 / max(self.grid))


def sample_views(case: Case, count: int) -> LabelledViews:
    """Render `count` views of the wall, which has a different texture in each batch item."""
    with fork_seeded_rng(case.seed, count, "contract views"):
        twist = (0.08 * torch.randn(case.batch, count, 3, 3, dtype=torch.float64)).triu(1)
        poses = torch.eye(4, dtype=torch.float64).repeat(case.batch, count, 1, 1)
        poses[..., :3, :3], poses[..., :3, 3] = (
            (twist - twist.mT).matrix_exp(),
            torch.rand(case.batch, count, 3) - 0.5,
        )
        # The last view revisits the first one's pose.
        if count > 2:
            poses[:, -1] = poses[:, 0]
            poses[:, -1, 0, 3] += 0.04
        focal = case.width * (0.9 + 0.2 * torch.rand(case.batch, count, dtype=torch.float64))
        frequencies = 4 * torch.randn(case.batch, 1, 3, 3)
    intrinsics = poses.new_tensor([[0, 0, 0.48 * case.width], [0, 0, 0.53 * case.height], [0, 0, 1]])
    intrinsics = intrinsics + focal[..., None, None] * poses.new_tensor([1, 1.1, 0]).diag()
    cameras = Cameras(poses, intrinsics, case.height, case.width)
    depth = (WALL_Z - cameras.position[..., 2, None, None]) / compute_ray_directions(cameras)[:, :, 2]
    images = 0.5 + 0.4 * (frequencies @ unproject(cameras, depth).float().flatten(3)).sin().unflatten(
        3, depth.shape[2:]
    )
    normal = torch.tensor([0.0, 0.0, -1.0])[:, None, None].expand_as(images).clone()
    return LabelledViews(Views(images, cameras), depth.float(), normal, torch.ones_like(depth, dtype=torch.bool))


def sample_window(case: Case) -> Window:
    """Return context and targets of the wall. Batch items of even index are metric."""
    views = sample_views(case, case.context_views + case.target_views)
    context = views.views.select(range(case.context_views))
    target = views.map(lambda tensor: tensor[:, case.context_views :].clone())
    assert views.depth is not None
    depth = views.depth[:, : case.context_views]
    return Window(context, target, torch.arange(case.batch) % 2 == 0, context_depth=depth)


def sample_state(volume: Volume, source_count: int, residual: Float[Tensor, "batch 4 x y z"]) -> DenseState:
    """Return a half-transparent state with evidence, whose `residual` serves as a model's parameters."""
    with fork_seeded_rng(0, 0, "contract state"):
        noise = (
            torch.rand(1, 4 + source_count, *volume.shape).expand(len(residual), -1, -1, -1, -1).to(residual.device)
        )
    confidence = noise[:, 0]
    evidence = StateEvidence(
        confidence=confidence,
        unknown_probability=1 - confidence,
        provenance=noise[:, 4:].softmax(1),
        base_density_logits=0.6 * confidence - 0.5,
        base_color=0.1 + 0.8 * noise[:, 1:4],
        density_residual=residual[:, 0],
        color_logit_residual=residual[:, 1:],
        gate=1 - 0.75 * confidence,
    )
    return DenseState.from_evidence(volume, evidence)


def sample_degenerate_windows(case: Case) -> dict[str, Window]:
    """Return the degenerate windows that occur in real data, by description."""
    window = sample_window(case)
    context, target, context_depth = window.context, window.target, window.context_depth
    assert context_depth is not None
    assert target.depth is not None
    assert target.normal is not None
    assert target.mask is not None

    def replace_poses(views: Views, poses: Tensor) -> Views:
        return Views(
            views.images,
            attrs.evolve(views.cameras, camera_to_world=poses.expand_as(views.cameras.camera_to_world)),
        )

    def zero_images(views: Views) -> Views:
        return Views(torch.zeros_like(views.images), views.cameras)

    def replace_inputs(source: Views = context, **labels: object) -> Window:
        altered = attrs.evolve(target, **labels)  # type: ignore[arg-type]
        # The context's depth is NaN where the first target's does.
        depth = None if altered.depth is None else 0 * altered.depth[:, :1] + context_depth
        return Window(source, altered, window.metric, context_depth=depth)

    first_pose = context.cameras.camera_to_world[:, :1]
    reversed_poses = target.views.cameras.camera_to_world * first_pose.new_tensor([-1, 1, -1, 1])
    reversed_poses[..., 2, 3] -= 100
    nan_columns = torch.where(torch.arange(case.width) % 3 == 0, torch.nan, 1.0)
    return {
        "black images": replace_inputs(zero_images(context), views=zero_images(target.views)),
        "coincident cameras": replace_inputs(
            replace_poses(context, first_pose), views=replace_poses(target.views, first_pose)
        ),
        "an empty mask": replace_inputs(mask=~target.mask),
        "some NaN depth and normals": replace_inputs(
            depth=target.depth * nan_columns, normal=target.normal * nan_columns
        ),
        "only NaN depth and normals": replace_inputs(
            depth=target.depth * torch.nan, normal=target.normal * torch.nan
        ),
        "no labels": replace_inputs(depth=None, normal=None, mask=None),
        "rays that miss the volume": replace_inputs(views=replace_poses(target.views, reversed_poses)),
    }


def add_required_parts(record: Record, needs: frozenset[str]) -> Record:
    """Keep the scene only if it is in `needs`, and derive the video parts in `needs` from the prediction."""
    prediction, context, cameras = record.prediction, record.require("context"), record.require("context_cameras")
    source_count, device = cameras.count, prediction.device

    def project_channels(frames: Float[Tensor, "batch view channel height width"], size: int) -> Tensor:
        projection = torch.arange(frames.shape[2] * size, device=device).sin().view(-1, size)
        return frames.movedim(2, -1) @ projection

    sigma = torch.linspace(0.3, 0.9, 8, device=device)[: len(prediction)]
    slots = grid_slots(source_count, *context.shape[-2:], grid=(2, 3)).to(device).expand(len(context), -1, -1, -1)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        parts = {
            "flow": FlowRecord(sigma, -prediction, -record.target),
            "features": FeatureRecord(
                *(project_channels(frames, FEATURE_COUNT).sin().mean((2, 3)) for frames in (prediction, context))
            ),
            "attention": AttentionRecord(
                project_channels(prediction[..., ::2, ::2], 6 * source_count).softmax(-1), slots
            ),
            "model_log_error": prediction.mean(2) - 3,
        }
    changes = {name: part for name, part in parts.items() if name in needs}
    if "context" in needs and source_count > 2:
        # One context view faces away, so that not everything overlaps.
        poses = cameras.camera_to_world.clone()
        poses[:, -1] *= poses.new_tensor([-1, 1, -1, 1])
        changes["context_cameras"] = attrs.evolve(cameras, camera_to_world=poses)
    scene = record.scene if needs & {"scene", *MEASUREMENTS} else None
    return attrs.evolve(record, scene=scene, **changes)  # type: ignore[arg-type]
