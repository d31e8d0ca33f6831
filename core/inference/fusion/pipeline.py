"""The stages of fusion."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from core.inference.depth import fit_volume_to_depth
from core.inference.fusion.consistency import ViewMaps, compute_consensus, rank_neighbors
from core.inference.fusion.exposure import estimate_exposure
from core.inference.fusion.merging import SurfelBuffer
from core.inference.fusion.surfels import ViewSurfels, build_view_surfels
from core.inference.ordering import list_in_spread_order
from core.precision import full_precision
from core.progress import progress_bar
from core.records import COLOR_MARGIN, DepthMaps, Views
from core.records.color import shift_color_logits
from core.states.surfel.projection import Blending, SurfelCamera
from core.states.surfel.state import SurfelState

BLENDING = Blending(depth_power=5, angle_power=4, angle_scale=0.02, stretch=0.25, layer_count=5.0)
# The ranks of the neighbors that a view is compared with. Distant ones expose errors that adjacent views share.
NEIGHBOR_RANKS = (0, 1, 2, 3, 5, 7, 10, 14)
# Surfels that only add a viewing direction are kept until the state holds this many views' pixels.
APPEARANCE_BUDGET = 28


@full_precision
@torch.no_grad()
def fuse_depth_maps(
    views: Views, depth_maps: DepthMaps, valid_mask: Bool[Tensor, "1 view height width"] | None = None
) -> SurfelState:
    """Fuse the pixels of `views` where `valid_mask` holds, at `depth_maps` in the units of their cameras."""
    size, volume = views.images.shape[-2:], fit_volume_to_depth(views.cameras, depth_maps.depth)
    voxel_size = float(volume.voxel_size)
    maps = ViewMaps(
        volume.localize(views.cameras),
        views.images[0],
        torch.ones_like(views.images[0, :, 0], dtype=torch.bool) if valid_mask is None else valid_mask[0],
        1 / _resize_maps(voxel_size / depth_maps.depth[0], size),
        _resize_maps(depth_maps.uncertainty[0], size),
    )
    neighbors = rank_neighbors(maps)[:, [rank for rank in NEIGHBOR_RANKS if rank < views.cameras.count - 1]]
    exposure = estimate_exposure(maps, neighbors)
    surfels = ViewSurfels.concatenate(_merge_views(maps, neighbors, exposure, depth_maps, voxel_size))
    evidence = surfels.build_evidence()
    return SurfelState(
        volume,
        color=evidence.base_color,
        **{name: values[None] for name, values in surfels.build_geometry(evidence)._asdict().items()},
        blending=(*BLENDING,),
        exposure=exposure[None],
        evidence=evidence,
        context_cameras=views.cameras,
    )


def _merge_views(
    maps: ViewMaps,
    neighbors: Int[Tensor, "view neighbor"],
    exposure: Float[Tensor, "view 3"],
    depth_maps: DepthMaps,
    voxel_size: float,
) -> list[ViewSurfels]:
    """Return the surfels of each view that no neighbor sees through and that are no duplicates."""
    view_count, size = len(maps.depth), maps.depth.shape[1:]
    buffer, parts = SurfelBuffer(BLENDING, maps.depth), list[ViewSurfels]()
    with progress_bar("Fusing views", view_count) as bar:
        for index in list_in_spread_order(view_count):
            consensus = compute_consensus(maps, index, neighbors[index])
            color = maps.images[index].clamp(COLOR_MARGIN, 1 - COLOR_MARGIN)
            color = shift_color_logits(color, -exposure[index, :, None, None])
            sweep = torch.stack([depth_maps.base_depth[0, index] / voxel_size, depth_maps.confidence[0, index]])
            cameras, (base_depth, confidence) = maps.cameras.select([index]), _resize_maps(sweep, size)
            neighbor_cameras = maps.cameras.select(neighbors[index].tolist() or [index])
            surfels = build_view_surfels(cameras, neighbor_cameras, index, color, base_depth, confidence, consensus)

            max_fraction = (APPEARANCE_BUDGET - buffer.count / size.numel()) / (view_count - len(parts))
            camera = SurfelCamera.from_cameras(cameras, 0, 0)
            novel_mask = buffer.find_novel_pixels(
                camera, color, consensus.depth.view(size), maps.uncertainty[index], max_fraction
            )
            keep_mask = (maps.valid_mask[index] & novel_mask).flatten() & ~consensus.floater_mask
            parts.append(kept := surfels.select(keep_mask.nonzero()[:, 0]))
            buffer.append(kept.build_geometry(kept.build_evidence()), kept.color)
            bar.advance()
    return parts


def _resize_maps(maps: Float[Tensor, "map _ _"], size: torch.Size) -> Float[Tensor, "map height width"]:
    return maps if maps.shape[1:] == size else functional.interpolate(maps[None], size, mode="bilinear")[0]
