"""Builds a view graph: the source views and the typical depth of each view. Nothing here is learned."""

import math
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from core.geometry import compute_ray_directions, compute_size_with_area
from core.precision import full_precision
from core.records import Cameras, Views
from core.stereo import (
    compute_camera_baseline,
    compute_depth_probability,
    compute_interquantile_mass,
    estimate_typical_depth,
    select_source_views,
)
from plugins.evidence_fine.cost_volume import average_over_sources
from plugins.evidence_fine.depth_axis import DepthAxis
from plugins.evidence_fine.pyramid import ImagePyramid, Size
from plugins.evidence_fine.view_graph import ChunkRunner, ViewGraph

SOURCE_COUNT = 3
# Overlap is measured for this many candidates of each view, at a square grid of pixels and at these multiples of
# the typical depth.
CANDIDATE_COUNT, GRID_SIZE, DEPTH_FACTORS = 48, 4, (0.7, 1.2, 2.5)
# A source is worth half at these triangulation angles, in radians, and most between them.
MIN_ANGLE, MAX_ANGLE = math.radians(4), math.radians(22)
# Selection and the scale sweep depend on each other, so they alternate this many times.
SELECTION_ROUNDS = 2
SCALE_SWEEP_PIXELS, SCALE_SWEEP_PLANES = 40 * 56, 48
# Its unit is the baseline: it spans 0.4 to 300 baselines.
SCALE_AXIS = DepthAxis(0.05, -math.log(2.5), -math.log(0.05), 300.0, 0.0)
# The typical depth is the mean of the votes between these quantiles. A depth range is limited only towards the
# camera, so near surfaces decide it.
NEAR_QUANTILES = (0.15, 0.55)
# Views are compared with all others in blocks of this many pairs.
MAX_BLOCK_PAIRS = 2**18


class SourceSelection(NamedTuple):
    """The indices of each view's sources. `mask` is false where a view has too few."""

    indices: Int[Tensor, "batch view source"]
    mask: Bool[Tensor, "batch view source"]


class _ScaleEstimate(NamedTuple):
    depth_in_baselines: Float[Tensor, " image"]


@full_precision
@torch.no_grad()
def build_shared_range_graph(views: Views, pyramid: ImagePyramid, size: Size, default_depth: float) -> ViewGraph:
    """Give all views of a batch item one typical depth, or `default_depth` if their cameras coincide."""
    cameras, (batch_size, count) = views.cameras, views.images.shape[:2]
    resized = Views(pyramid.get_images(size).unflatten(0, (batch_size, count)), cameras.resized(*size))
    baseline = compute_camera_baseline(cameras).float()
    has_baseline = baseline > 1e-5 * default_depth
    depth = estimate_typical_depth(resized, baseline.where(has_baseline, 1)).where(has_baseline, default_depth)
    parallax = cameras.intrinsics[..., 0, 0].mean(1) / cameras.width * baseline / depth
    indices = select_source_views(cameras, depth)
    return ViewGraph.from_cameras(
        cameras,
        indices,
        torch.full_like(indices, count > 1, dtype=torch.bool),
        depth[:, None].expand(-1, count),
        parallax[:, None].expand(-1, count),
        torch.arange(count, device=depth.device).expand(batch_size, count, count),
    )


@full_precision
@torch.no_grad()
def build_per_view_range_graph(
    cameras: Cameras,
    pyramid: ImagePyramid,
    default_depth: float,
    *,
    invalid_fraction: Float[Tensor, "all_images 1 _ _"] | None = None,
    chunk_size: int | None = None,
    source_dropout: float = 0.0,
) -> ViewGraph:
    """Give each view its own typical depth, or `default_depth` if its sources have no baseline.

    `source_dropout` is the probability of removing each source but one.
    """
    position = cameras.position
    view_indices = torch.arange(cameras.count, device=position.device)[:, None].expand(len(position), -1, 1)
    size = compute_size_with_area(cameras.height, cameras.width, SCALE_SWEEP_PIXELS)

    def gather(values: Tensor, sources: SourceSelection) -> Tensor:
        return values[torch.arange(len(values), device=values.device)[:, None, None], sources.indices]

    def compute_baseline(sources: SourceSelection) -> Float[Tensor, "batch view"]:
        squared_distance = (gather(position, sources) - position[:, :, None]).square().sum(-1)
        return ((squared_distance * sources.mask).sum(-1) / sources.mask.sum(-1).clamp_min(1)).sqrt()

    def build_graph(sources: SourceSelection, depth: Float[Tensor, "batch view"]) -> ViewGraph:
        focal_length = (cameras.intrinsics[..., 0, 0] * cameras.intrinsics[..., 1, 1]).sqrt() / cameras.width
        parallax = 1.2 * focal_length * compute_baseline(sources) / depth
        # A source at the same position matches at every depth, which the network would take for the sky.
        baseline = (gather(position, sources) - position[:, :, None]).norm(dim=-1)
        sources = sources._replace(mask=sources.mask & (baseline > 1e-6 * position.norm(dim=-1, keepdim=True)))
        group = torch.cat([view_indices, sources.indices], -1)
        return ViewGraph.from_cameras(cameras, *sources, depth, parallax, group, invalid_fraction)

    def estimate_depth(sources: SourceSelection) -> Float[Tensor, "batch view"]:
        baseline = compute_baseline(sources)
        # A smaller baseline is the rounding error of float32 positions.
        has_baseline = baseline > 1e-6 * position.norm(dim=-1)
        graph = build_graph(sources, baseline.where(has_baseline, 1))
        (scale,) = ChunkRunner(chunk_size and 8 * chunk_size).run_stage(graph, partial(_sweep_scale, pyramid, size))
        depth = (scale.view_as(baseline) * baseline).where(has_baseline, default_depth)
        # The median with the sources, in which a view has two votes, removes isolated failures.
        votes = [depth[..., None], depth[..., None], gather(depth, sources).where(sources.mask, depth[..., None])]
        return torch.cat(votes, -1).sort(-1).values[..., (SOURCE_COUNT + 2) // 2]

    if cameras.count > SOURCE_COUNT + 1:
        depth = _guess_depth(position)
        for _ in range(SELECTION_ROUNDS):
            depth = estimate_depth(select_sources(cameras, depth))
        return build_graph(_drop_sources(select_sources(cameras, depth), source_dropout), depth)
    shifts = torch.arange(1, SOURCE_COUNT + 1, device=position.device)
    indices = (view_indices + shifts) % cameras.count
    sources = _drop_sources(SourceSelection(indices, (shifts < cameras.count).expand_as(indices)), source_dropout)
    return build_graph(sources, estimate_depth(sources))


def select_sources(cameras: Cameras, typical_depth: Float[Tensor, "batch view"]) -> SourceSelection:
    """Greedily select the views that triangulate most of each view, from positions that differ from each other."""
    cameras = cameras.resized(1, 1)
    projection = cameras.intrinsics @ cameras.rotation.mT
    directions = compute_ray_directions(cameras.resized(GRID_SIZE, GRID_SIZE)).flatten(3).mT
    points = torch.cat([factor * typical_depth[..., None, None] * directions for factor in DEPTH_FACTORS], 2)
    batch_indices = torch.arange(len(points), device=points.device)[:, None, None]
    blocks = []
    for block in _split_views(cameras.count):
        translation = cameras.position[:, None] - cameras.position[:, block, None]
        # A shortlist from the central ray alone keeps the cost of a pair of views small.
        center = points[:, block, None].mean(3, keepdim=True)
        worth, source_rays = _score_triangulation(center, translation[:, :, :, None])
        alignment = (source_rays[:, :, :, 0] * cameras.rotation[:, None, :, :, 2]).sum(-1).clamp_min(0)
        order = _quantize(worth[..., 0] * alignment**6).argsort(dim=-1, descending=True, stable=True)
        candidates = order[..., :CANDIDATE_COUNT]
        translation = translation.take_along_dim(candidates[..., None], 2)
        worth, source_rays = _score_triangulation(points[:, block, None], translation[:, :, :, None])
        x, y, z = (source_rays @ projection[batch_indices, candidates].mT).unbind(-1)
        # The margin makes the score continuous at the image border.
        margin = torch.stack([x, z - x, y, z - y]).amin(0) / z.clamp_min(1e-6)
        chosen, mask = _select_greedily(worth * (0.5 + 8 * margin).clamp(0, 1) * (z > 0), translation)
        blocks.append((candidates.take_along_dim(chosen, 2), mask))
    return SourceSelection(*(torch.cat(parts, 1) for parts in zip(*blocks, strict=True)))


def _score_triangulation(
    points: Float[Tensor, "*#shape 3"], translation: Float[Tensor, "*#shape 3"]
) -> tuple[Float[Tensor, "*shape"], Float[Tensor, "*shape 3"]]:
    """Score a source at `translation` for `points`, both relative to the reference. Also return its unit rays."""
    distance, source_distance = points.norm(dim=-1), (points - translation).norm(dim=-1).clamp_min(1e-30)
    source_rays = (points - translation) / source_distance[..., None]
    squared_angle = (source_rays - points / distance[..., None]).square().sum(-1)
    scale_penalty = 1 + ((source_distance / distance).log() / 0.4).square()
    worth = squared_angle / (squared_angle + MIN_ANGLE**2) / (1 + squared_angle / MAX_ANGLE**2)
    return worth / scale_penalty, source_rays


def _select_greedily(
    worth: Float[Tensor, "batch view candidate point"], translation: Float[Tensor, "batch view candidate 3"]
) -> SourceSelection:
    coverage, novelty = torch.zeros_like(worth[:, :, :1]), torch.ones_like(worth[..., 0])
    baseline, indices, masks = translation.norm(dim=-1), [], []
    for _ in range(SOURCE_COUNT):
        gain = novelty * (worth / (1 + 2 * coverage)).mean(-1)
        index = _quantize(gain).argmax(-1, keepdim=True)
        indices.append(index)
        masks.append(gain.take_along_dim(index, 2) > 1e-7)
        coverage = coverage + worth.take_along_dim(index[..., None], 2)
        separation = (translation - translation.take_along_dim(index[..., None], 2)).norm(dim=-1)
        longer_baseline = baseline.maximum(baseline.take_along_dim(index, 2)).clamp_min(1e-30)
        novelty = novelty * (2 * separation / longer_baseline).clamp(max=1)
    return SourceSelection(torch.cat(indices, 2), torch.cat(masks, 2))


def _quantize(scores: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Round to 1%, so that ties on a regular camera path break the same way in every world frame."""
    return (100 * scores.clamp_min(1e-30).log()).round()


def _split_views(count: int) -> list[slice]:
    block_size = max(1, MAX_BLOCK_PAIRS // (count + CANDIDATE_COUNT * GRID_SIZE**2 * len(DEPTH_FACTORS)))
    return [slice(start, start + block_size) for start in range(0, count, block_size)]


def _guess_depth(position: Float[Tensor, "batch view 3"]) -> Float[Tensor, "batch view"]:
    """Guess one depth from the spacing of the cameras, or from their extent if most of them nearly coincide."""
    spacing = [
        (position[:, block, None] - position[:, None]).norm(dim=-1).topk(3, largest=False).values[..., -1]
        for block in _split_views(position.shape[1])
    ]
    extent = (position - position.mean(1, keepdim=True)).norm(dim=-1).mean(1, keepdim=True)
    median_spacing = torch.cat(spacing, 1).sort(1).values[:, position.shape[1] // 2, None]
    depth = (5 * median_spacing).maximum(0.2 * extent)
    return depth.where(depth > 0, 1).expand(position.shape[:2])


def _drop_sources(sources: SourceSelection, probability: float) -> SourceSelection:
    if not probability:
        return sources
    draws = torch.rand(sources.mask.shape, device=sources.mask.device) * sources.mask
    kept = (draws >= probability) | (draws == draws.amax(-1, keepdim=True))
    return sources._replace(mask=sources.mask & kept)


def _sweep_scale(pyramid: ImagePyramid, size: Size, graph: ViewGraph) -> _ScaleEstimate:
    """Let the pixels vote for a depth. The typical depth of `graph` is its baseline."""
    planes = SCALE_AXIS.compute_planes(SCALE_SWEEP_PLANES, graph.typical_depth.device)
    depths = graph.typical_depth[..., None] * SCALE_AXIS.decode(planes)[:, None, None]
    cost, mask = pyramid.get_level(graph, size).match(depths)
    probability = compute_depth_probability(average_over_sources(cost, mask)[None])[0]
    # Cubing lets the pixels with one clear match outvote the many that have none.
    votes = (probability.pow(3) * mask.amax(1).movedim(1, -1)).sum((1, 2)) + 1e-6
    mass = compute_interquantile_mass(functional.normalize(votes, 1, -1), *NEAR_QUANTILES)
    return _ScaleEstimate(SCALE_AXIS.decode((mass * planes).sum(-1) / mass.sum(-1)))
