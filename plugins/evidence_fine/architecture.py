"""Surfels = plane sweep evidence + gate * bounded residual."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional

from core.extension import Architecture, Loss
from core.geometry import resize_images, resize_to_area
from core.plugin import hookimpl
from core.precision import full_precision
from core.records import DepthMaps, Views, Volume
from core.states import SurfelState
from plugins.evidence_fine.assembly import (
    PREDICTION_CHANNELS,
    SurfelLayer,
    SurfelPredictions,
    assemble_state,
    decode_uncertainty,
)
from plugins.evidence_fine.config import PRESETS, EvidenceFineConfig
from plugins.evidence_fine.depth_estimation import DepthEstimation
from plugins.evidence_fine.layers import Features, Head, UNet, to_channels_last
from plugins.evidence_fine.networks import DepthEstimate
from plugins.evidence_fine.pyramid import ImagePyramid, resize_maps
from plugins.evidence_fine.sky import compute_enclosure, fall_back_to_sweep, suppress_false_sky
from plugins.evidence_fine.source_selection import build_per_view_range_graph, build_shared_range_graph
from plugins.evidence_fine.stage_loss import STAGE_OUTPUTS, StageDepthLoss, collect_stage_outputs
from plugins.evidence_fine.stereo_network import StereoNetwork
from plugins.evidence_fine.surfel_grids import (
    BACKDROP_CELL_SIZE,
    build_backdrop_surfels,
    build_surface_surfels,
    pool_to_backdrop,
)
from plugins.evidence_fine.view_graph import ChunkRunner, Maps

# Cameras without a baseline give no scale. Their typical depth is then this, in the units of the cameras, or this
# fraction of a volume's longest side.
DEFAULT_DEPTH, DEFAULT_DEPTH_FRACTION = 3.2, 0.4
# `estimate_depth` processes this many output pixels at a time.
CPU_CHUNK_PIXELS, GPU_CHUNK_PIXELS = 2 * 10**5, 4 * 10**6
# Scales `trust` when it starts at zero, so that it reaches 1 in the first few dozen updates.
TRUST_GAIN = 25.0


class EvidenceFine(Architecture, StereoNetwork):
    """Multi-view stereo with one surfel for each pixel, a bounded and gated completion and a depth uncertainty."""

    name = "evidence_fine"
    Config = EvidenceFineConfig
    stores_uncertainty = True
    estimates_depth = True
    capturable = True
    supplies = frozenset({STAGE_OUTPUTS})
    presets: ClassVar[dict[str, Any]] = PRESETS
    bundled_runs: ClassVar[Mapping[str, Path]] = {"pretrained": Path(__file__).parent / "pretrained"}

    def __init__(self, config: EvidenceFineConfig | None = None) -> None:
        super().__init__(config)
        self.build_stereo_modules()
        backdrop_widths, channel_count = self.config.backdrop_widths, sum(PREDICTION_CHANNELS)
        self.surface_head = Head(self.config.full_widths[0], channel_count - 1)
        self.backdrop = nn.Sequential(
            nn.Conv2d(self.config.half_widths[0] + 5, backdrop_widths[0], 1), UNet(backdrop_widths)
        )
        self.backdrop_head = Head(backdrop_widths[0], channel_count)
        # Interpolates the surfels from the swept depth to the network's.
        self.trust = nn.Parameter(torch.tensor(0.0 if self.config.start_from_evidence else 3.0))

    def forward(self, context: Views, volume: Volume) -> SurfelState:
        """Sweep for a depth without parameters, then correct it and complete its surroundings."""
        return self._encode(context, volume)[0]

    def encode_with_auxiliary_outputs(
        self, context: Views, volume: Volume
    ) -> tuple[SurfelState, Mapping[str, Tensor]]:
        """Also return the output of each stage, for the `stage_depth` loss."""
        state, estimation = self._encode(context, volume)
        return state, collect_stage_outputs(estimation, volume)

    @torch.no_grad()
    def estimate_depth(
        self,
        views: Views,
        *,
        valid_mask: Bool[Tensor, "1 view height width"] | None = None,
        advance: Callable[[], object] | None = None,
    ) -> DepthMaps:
        """Encode each view once, with three source views and its own depth range. See `Architecture`."""
        views = views.map(Tensor.float)
        cameras, pyramid = views.cameras, ImagePyramid(views.images.flatten(0, 1))
        sizes = self.compute_working_sizes(cameras.height, cameras.width)
        chunk_size = max(
            1, (CPU_CHUNK_PIXELS if views.images.is_cpu else GPU_CHUNK_PIXELS) // math.prod(sizes.output)
        )
        invalid_fraction = None
        if valid_mask is not None and not valid_mask.all():
            invalid_fraction = functional.adaptive_max_pool2d((~valid_mask).flatten(0, 1).float(), sizes.full)[
                :, None
            ]
        graph = build_per_view_range_graph(
            cameras, pyramid, DEFAULT_DEPTH, invalid_fraction=invalid_fraction, chunk_size=chunk_size
        )
        estimation = DepthEstimation(self, pyramid, graph, sizes, cross_check=True, runner=ChunkRunner(chunk_size))
        if advance:
            estimation.runner.on_progress = _call_every(estimation.count_stages(), advance)
        base_log_depth, confidence, estimate, _ = estimation.run()
        if self.config.cascade:
            enclosure = compute_enclosure(estimate, graph, self.axis)
            estimate = suppress_false_sky(estimate, enclosure, self.axis)
        else:
            # Without the cascade, only the surfels' uncertainty is calibrated.
            estimate = estimate._replace(log_uncertainty=self._predict_surface(estimate).log_uncertainty[:, 0])
        relative_depth, uncertainty = self._decode_estimate(estimate)
        relative_base_depth = self.axis.decode(resize_maps(base_log_depth, sizes.output))
        if self.config.cascade:
            relative_depth = fall_back_to_sweep(relative_depth, relative_base_depth, uncertainty, enclosure)
        maps = (
            graph.typical_depth * relative_depth,
            graph.typical_depth * relative_base_depth,
            resize_maps(confidence, sizes.output).clamp(0, 1),
            uncertainty,
        )
        return DepthMaps(*(values.unflatten(0, views.images.shape[:2]) for values in maps))

    def _encode(self, context: Views, volume: Volume) -> tuple[SurfelState, DepthEstimation]:
        config, views = self.config, Views(context.images.float(), volume.localize(context.cameras))
        pyramid, surfel_views = ImagePyramid(views.images.flatten(0, 1)), views
        if views.images[0, :, 0].numel() > config.surfels:
            surfel_views = resize_to_area(views, config.surfels // views.cameras.count)
        default_depth, cameras = DEFAULT_DEPTH_FRACTION * max(volume.shape), surfel_views.cameras
        if config.cascade:
            sizes, dropout = self.compute_working_sizes(cameras.height, cameras.width), config.source_dropout
            graph = build_per_view_range_graph(
                views.cameras, pyramid, default_depth, source_dropout=dropout * self.training
            )
        else:
            sizes = self.compute_working_sizes(views.cameras.height, views.cameras.width)
            graph = build_shared_range_graph(views, pyramid, sizes.half, default_depth)
        estimation = DepthEstimation(self, pyramid, graph, sizes, config.cross_check)
        base_log_depth, confidence, estimate, half_features = estimation.run()

        def resize_to_surfels(maps: Features) -> Features:
            return full_precision(resize_images)(maps[None], cameras.height, cameras.width)[0]

        # From here on, depths are logarithms of planar depth over the typical depth.
        base = self.axis.decode(resize_maps(base_log_depth, sizes.output)).log()
        predicted, trust = self._decode_estimate(estimate)[0].log(), self._compute_trust()
        depth_change = trust * (predicted - base)
        predictions = self._predict_surface(estimate)._replace(depth_change=depth_change[:, None])
        if config.start_from_evidence:
            predictions = predictions._replace(log_uncertainty=trust * predictions.log_uncertainty)
        surface_base, confidence = (resize_to_surfels(maps[:, None])[:, 0] for maps in (base, confidence))
        surface = SurfelLayer(
            build_surface_surfels(surfel_views, graph, graph.typical_depth * surface_base.exp(), confidence),
            SurfelPredictions(*map(resize_to_surfels, predictions)),
        )

        rows, columns = (max(2, round(side / BACKDROP_CELL_SIZE)) for side in sizes.refinements[0])
        grid = build_backdrop_surfels(
            views.cameras, pyramid.get_images(sizes.half), graph.typical_depth * base.exp(), (rows, columns)
        )
        # Each cell starts at the predicted surface, and a network extends that outside the image.
        predicted, depth_change, half_features = (
            pool_to_backdrop(maps, (rows, columns))
            for maps in (predicted.detach(), depth_change.detach(), half_features)
        )
        inputs = torch.cat([4 * grid.color - 2, torch.stack([predicted, grid.density_logits / 2], 1)], 1)
        features = self.backdrop(torch.cat([to_channels_last(inputs), half_features], 1))
        predictions = SurfelPredictions.from_channels(self.backdrop_head(features))
        backdrop = SurfelLayer(
            grid, predictions._replace(depth_change=predictions.depth_change + depth_change[:, None])
        )
        normal_weight = trust if config.start_from_evidence else None
        return assemble_state(volume, cameras, surface, backdrop, config, normal_weight), estimation

    def _compute_trust(self) -> Float[Tensor, ""]:
        if not self.config.start_from_evidence:
            return self.trust.tanh()
        # Unlike `abs`, this has a gradient at zero.
        return (TRUST_GAIN * self.trust.where(self.trust >= 0, -self.trust)).clamp(max=1)

    def _decode_estimate(self, estimate: DepthEstimate) -> tuple[Maps, Maps]:
        """Return depth over the typical depth, and its expected relative error."""
        log_depth, error = estimate.log_depth, decode_uncertainty(estimate.log_uncertainty.detach())
        if self.config.cascade:
            # The relative error of too large a depth is unbounded, so only certain pixels reach infinity.
            log_depth = log_depth.minimum(self.axis.far - error)
        return self.axis.decode(log_depth), error * self.axis.compute_relative_slope(log_depth.detach())

    def _predict_surface(self, estimate: DepthEstimate) -> SurfelPredictions:
        """Return the surface head's predictions, with a `depth_change` of zero."""
        predictions = SurfelPredictions.from_channels(
            functional.pad(self.surface_head(estimate.hidden_features), (0, 0, 0, 0, 1, 0))
        )
        log_uncertainty = estimate.log_uncertainty
        if self.config.cascade:
            slope = self._decode_estimate(estimate)[1] / decode_uncertainty(log_uncertainty)
            log_uncertainty = (log_uncertainty + slope.log()).detach()
        offset = resize_maps(predictions.log_uncertainty, log_uncertainty.shape[-2:])
        return predictions._replace(log_uncertainty=offset + log_uncertainty[:, None])


def _call_every(interval: int, callback: Callable[[], object]) -> Callable[[int], None]:
    """Return a function that accumulates counts, and calls `callback` once for every `interval` of them."""
    total = 0

    def add_count(count: int) -> None:
        nonlocal total
        for _ in range(total // interval, (total + count) // interval):
            callback()
        total += count

    return add_count


@hookimpl
def scene_state_architectures() -> list[type[Architecture]]:
    """Register the architecture."""
    return [EvidenceFine]


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss on its stages."""
    return [StageDepthLoss]
