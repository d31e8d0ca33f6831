"""Builders for the stereo stages of `evidence_fine`."""

import attrs
import torch

from core import Cameras, SceneModel, VolumeConfig
from core.stereo import select_source_views
from plugins.evidence_fine.architecture import EvidenceFine, EvidenceFineConfig
from plugins.evidence_fine.pyramid import ImagePyramid
from plugins.evidence_fine.view_graph import ViewGraph
from tests.helpers.geometry import make_rotation

SMALL_OPTIONS = {
    "image_pixels": 48 * 64,
    "volume_widths": (4, 4),
    "half_widths": (8, 8),
    "full_widths": (8,),
    "backdrop_widths": (8,),
}
CASCADE_OPTIONS = {
    "image_pixels": 1024,
    "planes": 32,
    "start_from_evidence": True,
    "cross_check": True,
    "cascade": True,
    "learned_matching": True,
    "coarse_feature_widths": (8,),
    "fine_feature_widths": (8,),
}


def make_view_graph(cameras, source_indices=None, invalid_fraction=None):
    depth = torch.full_like(cameras.position[..., 0], 3.0)
    indices = select_source_views(cameras, depth[:, 0]) if source_indices is None else source_indices
    mask = torch.full_like(indices, cameras.count > 1, dtype=torch.bool)
    return ViewGraph.from_cameras(cameras, indices, mask, depth, depth / 30, indices, invalid_fraction)


def make_pyramid_level(views, source_indices=None, invalid_fraction=None):
    views = views.map(torch.Tensor.float)
    graph = make_view_graph(views.cameras, source_indices, invalid_fraction)
    return ImagePyramid(views.images.flatten(0, 1)).get_level(graph, (views.cameras.height, views.cameras.width))


def make_fine_model(change=lambda state, _: state, weight_scale=None, **options):
    """Return a small frozen model. `change(state, architecture)` edits its output."""

    class ChangedEvidenceFine(EvidenceFine):
        def forward(self, context, volume):
            return change(super().forward(context, volume), self)

    architecture = ChangedEvidenceFine(EvidenceFineConfig(**SMALL_OPTIONS | options))
    random = torch.Generator().manual_seed(0)
    for parameter in architecture.parameters() if weight_scale else ():
        torch.nn.init.normal_(parameter, std=weight_scale, generator=random)
    return SceneModel(architecture, VolumeConfig()).requires_grad_(False)


def concatenate_cameras(*cameras):
    poses, intrinsics = (
        torch.cat([getattr(camera, name) for camera in cameras], 1) for name in ("camera_to_world", "intrinsics")
    )
    return Cameras(poses, intrinsics, cameras[0].height, cameras[0].width)


def transform_world(cameras, scale, translation=(0, 0, 0)):
    """Rotate the world, translate it and change its units."""
    poses, rotation = cameras.camera_to_world.double().clone(), make_rotation(1).double()
    poses[..., :3, :] = rotation @ poses[..., :3, :]
    poses[..., :3, 3] = scale * (poses[..., :3, 3] + torch.tensor(translation))
    return attrs.evolve(cameras, camera_to_world=poses)
