"""Runs the plane sweep and the learned stages over a view graph.

Each stage reads only the previous stage's results for a view and its sources, so each view is encoded once.
"""

from functools import partial
from typing import NamedTuple

import attrs
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from plugins.evidence_fine.consistency_features import (
    compute_cost_features,
    evaluate_hypotheses,
)
from plugins.evidence_fine.cost_volume import (
    average_over_sources,
    halve_resolution,
    minimize_over_sources,
    soft_clip,
)
from plugins.evidence_fine.cross_check import cross_check_confidence
from plugins.evidence_fine.feature_matching import MatchingFeatures, compute_feature_cost
from plugins.evidence_fine.layers import Features, upsample_features
from plugins.evidence_fine.networks import ConvexUpsampler, DepthEstimate, DepthRefinement, FeatureExtractor
from plugins.evidence_fine.plane_sweep import (
    PlaneSweep,
    compute_plane_depths,
    compute_volume_features,
    sweep_planes,
)
from plugins.evidence_fine.pyramid import ImagePyramid, Size, WorkingSizes, resize_maps
from plugins.evidence_fine.stereo_network import StereoNetwork
from plugins.evidence_fine.view_graph import AnyMaps, ChunkRunner, ViewGraph


class StereoOutputs(NamedTuple):
    """The results for every image: the sweep's at half size, and the final `estimate` at the output size.

    `half_features` are the hidden features of the last round at half size.
    """

    base_log_depth: AnyMaps
    confidence: AnyMaps
    estimate: DepthEstimate
    half_features: Features


class _AggregationOutputs(NamedTuple):
    log_depth: AnyMaps
    log_uncertainty: AnyMaps
    confidence: AnyMaps
    # The most probable depth at half size under the learned matching cost, and the probability near it.
    mode: Features | None


class _FeatureOutputs(NamedTuple):
    features: MatchingFeatures


@attrs.define(eq=False)
class DepthEstimation:
    """One pass of `network` over `graph`.

    If the runner has no chunk size, `stage_estimates` and `plane_logits` collect the intermediate results.
    """

    network: StereoNetwork
    pyramid: ImagePyramid
    graph: ViewGraph
    sizes: WorkingSizes
    cross_check: bool
    runner: ChunkRunner = attrs.field(factory=ChunkRunner)
    stage_estimates: list[DepthEstimate] = attrs.field(factory=list, init=False)
    plane_logits: list[Float[Tensor, "image height width plane"]] = attrs.field(factory=list, init=False)

    def count_stages(self) -> int:
        """Return how many times `run` passes the graph to the runner."""
        return 2 + len(self.network.half_refinements) + len(self.sizes.refinements)

    def get_planes(self) -> Float[Tensor, " plane"]:
        """Return the `log_depth` of the swept planes."""
        return self.network.axis.compute_planes(self.network.config.planes, self.graph.typical_depth.device)

    def run(self) -> StereoOutputs:
        """Run every stage."""
        network, sizes = self.network, self.sizes
        sweep = self.runner.run_stage(self.graph, self._sweep)
        features = self._extract_features(network.coarse_features, sizes.half)
        source_maps = torch.stack([sweep.log_depth, sweep.confidence], 1)
        aggregated = self.runner.run_stage(self.graph, partial(self._aggregate, sweep, source_maps, features))
        sweep, estimate = sweep._replace(volumes=None), DepthEstimate(*aggregated[:2])
        self._record(estimate)

        refine = partial(self._refine_graph, sweep, aggregated.mode)
        for refinement in network.half_refinements:
            assert isinstance(refinement, DepthRefinement)
            upsampler = network.half_upsampler if refinement is network.half_refinements[-1] else None
            estimate = refine(estimate, sizes.half, features, refinement, upsampler)
        half_features = estimate.hidden_features
        assert half_features is not None
        # Every finer level shares one refinement and reads the same hidden features.
        for size in sizes.refinements:
            features = self._extract_features(network.fine_features, size)
            estimate = estimate._replace(hidden_features=half_features)
            estimate = refine(estimate, size, features, network.full_refinement, network.full_upsampler)
        return StereoOutputs(sweep.log_depth, aggregated.confidence, estimate, half_features)

    def _record(self, estimate: DepthEstimate) -> None:
        if self.runner.chunk_size is None:
            self.stage_estimates.append(estimate)

    def _sweep(self, graph: ViewGraph) -> PlaneSweep:
        full, half = (self.pyramid.get_level(graph, size) for size in (self.sizes.full, self.sizes.half))
        return sweep_planes(full, half, self.network.axis, self.get_planes())

    def _extract_features(self, extractor: FeatureExtractor | None, size: Size) -> MatchingFeatures | None:
        if extractor is None:
            return None
        images, runner = self.pyramid.get_images(_double(size)), ChunkRunner(self.runner.chunk_size)
        return runner.run_stage(
            self.graph, lambda graph: _FeatureOutputs(extractor(images[graph.indices]))
        ).features

    def _aggregate(
        self, sweep: PlaneSweep, source_maps: Tensor, features: MatchingFeatures | None, graph: ViewGraph
    ) -> _AggregationOutputs:
        assert sweep.volumes is not None
        network, planes, half = self.network, self.get_planes(), self.pyramid.get_level(graph, self.sizes.half)
        logits, inputs = compute_volume_features(
            graph, network.axis, planes, sweep.volumes[graph.indices], source_maps
        )
        mode = None
        if features is None:
            logits_by_size = [network.aggregation(half, logits, inputs)]
        else:
            depths = compute_plane_depths(graph, network.axis, planes)
            cost, mask = compute_feature_cost(half, features, depths), half.match(depths)[1]
            mean = average_over_sources(cost, mask * sweep.source_weights[graph.indices, :, None])
            costs = torch.stack([mean, minimize_over_sources(cost, mask)], 1)
            costs = 8 * (costs - costs.mean(-1, keepdim=True))
            logits = network.aggregation(half, logits, torch.cat([inputs, halve_resolution(costs, -3)], 1))
            half_logits = upsample_features(logits.log_softmax(-1).movedim(-1, 1), half.size).movedim(1, -1)
            half_logits = half_logits - (costs * network.feature_cost_weights[:, None, None, None]).sum(1)
            logits_by_size, mode = [logits, half_logits], _find_mode(half_logits.detach(), planes)
        if self.runner.chunk_size is None:
            self.plane_logits += logits_by_size

        probability = logits_by_size[0].softmax(-1)
        log_depth = (probability * planes).sum(-1)
        deviation = (probability.detach() * (planes - log_depth.detach()[..., None]).abs()).sum(-1)
        confidence = sweep.confidence[graph.indices]
        if self.cross_check:
            confidence = cross_check_confidence(graph, network.axis, sweep)
        if half.valid_weight is not None:
            confidence = confidence * half.valid_weight
        return _AggregationOutputs(log_depth, (deviation + 0.01).log() + 2.5, confidence, mode)

    def _refine_graph(
        self,
        sweep: PlaneSweep,
        mode: Tensor | None,
        estimate: DepthEstimate,
        size: Size,
        features: MatchingFeatures | None,
        refinement: DepthRefinement,
        upsampler: ConvexUpsampler | None,
    ) -> DepthEstimate:
        """Run one refinement at `size` over the whole graph."""
        log_depth, log_uncertainty = (resize_maps(maps, size) for maps in estimate[:2])
        with torch.no_grad():
            source_maps = torch.cat(
                [log_depth[:, None], log_uncertainty[:, None], self.pyramid.get_images(size)], 1
            )
        is_half_size = refinement is not self.network.full_refinement

        def get_double_size_images(graph: ViewGraph) -> Tensor:
            return self.pyramid.get_images(_double(size))[graph.indices]

        def refine_chunk(graph: ViewGraph) -> DepthEstimate:
            level = self.pyramid.get_level(graph, size)
            full = self.pyramid.get_level(graph, self.sizes.full) if is_half_size else None
            proposals = [] if mode is None else [mode[:, 0]]
            hypotheses = evaluate_hypotheses(level, full, self.network.axis, sweep, source_maps, proposals)
            inputs = hypotheses.features
            if features is not None and mode is not None:
                cost = compute_feature_cost(level, features, hypotheses.depths)
                inputs += compute_cost_features(cost, hypotheses.in_frustum_weights, hypotheses.visibility_weights)
                inputs += [
                    4 * features[graph.indices].movedim(-1, 1),
                    3 * resize_maps(mode[graph.indices, 1:], size),
                ]
                inputs.append(_compute_subpixel_contrast(level.images, get_double_size_images(graph)))
            hidden_features = None if estimate.hidden_features is None else estimate.hidden_features[graph.indices]
            initial = DepthEstimate(log_depth[graph.indices], log_uncertainty[graph.indices], hidden_features)
            refined: DepthEstimate = refinement(level, initial, hypotheses.offsets, torch.cat(inputs, 1))
            self._record(refined)
            if upsampler is not None:
                refined = upsampler(refined, level.images, get_double_size_images(graph))
                self._record(refined)
            # Only the surfel head reads the finest hidden features, and the cascade's depth maps do not need it.
            is_unused = upsampler is not None and not is_half_size and self.runner.chunk_size is not None
            return refined._replace(hidden_features=None) if is_unused else refined

        return self.runner.run_stage(self.graph, refine_chunk)


def _double(size: Size) -> Size:
    return 2 * size[0], 2 * size[1]


def _compute_subpixel_contrast(
    images: Float[Tensor, "image 3 height width"], double_size_images: Float[Tensor, "image 3 _ _"]
) -> Float[Tensor, "image 4 height width"]:
    """Return the brightness of each pixel's four subpixels, relative to its own."""
    subpixels = functional.pixel_unshuffle(double_size_images.mean(1, keepdim=True), 2)
    return soft_clip(20 * (subpixels - images.mean(1, keepdim=True)))


def _find_mode(
    logits: Float[Tensor, "image height width plane"], planes: Float[Tensor, " plane"]
) -> Float[Tensor, "image 2 height width"]:
    """Return the mean `log_depth` and the total probability of the three planes around the most probable one."""
    window = logits.argmax(-1, keepdim=True).clamp(1, len(planes) - 2) + torch.arange(-1, 2, device=planes.device)
    probability = logits.softmax(-1).gather(-1, window)
    total = probability.sum(-1)
    return torch.stack([(probability * planes[window]).sum(-1) / total, total], 1)
