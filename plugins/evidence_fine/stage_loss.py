"""Deep supervision of every stage of the stereo network, in the context views."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from attrs.validators import ge
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.extension import Loss, LossConfig, LossOutput
from core.geometry import compute_gradient_error
from core.records import Record, Volume
from plugins.evidence_fine.assembly import decode_uncertainty
from plugins.evidence_fine.depth_estimation import DepthEstimation
from plugins.evidence_fine.view_graph import AnyMaps

# The name that the architecture supplies and this loss needs.
STAGE_OUTPUTS = "stereo_stages"
# Each stage has this fraction of the weight of the next.
STAGE_DECAY = 0.7
# Errors well below `PRECISION_SCALE` have `PRECISION_GAIN` times more gradient than large ones.
PRECISION_SCALE, PRECISION_GAIN = 0.02, 4.0
# A label cell whose `log_depth` has a larger range than this contains a depth edge.
EDGE_RANGE = 0.1


def collect_stage_outputs(estimation: DepthEstimation, volume: Volume) -> dict[str, Tensor]:
    """Name the intermediate results of an `estimation` in `volume`, with the typical depth in world units."""
    planes = estimation.get_planes()
    typical_depth = estimation.graph.typical_depth.view(len(volume.voxel_size), -1) * volume.voxel_size[:, None]
    outputs = {
        "planes": planes,
        "offset": torch.full_like(planes[0], estimation.network.axis.offset),
        "typical_depth": typical_depth.float().view(-1, 1, 1),
        **{f"logits/{index}": logits for index, logits in enumerate(estimation.plane_logits)},
        **{
            f"estimate/{index}": torch.stack([estimate.log_depth, estimate.log_uncertainty])
            for index, estimate in enumerate(estimation.stage_estimates)
        },
    }
    return {f"{STAGE_OUTPUTS}/{name}": values for name, values in outputs.items()}


@attrs.frozen(kw_only=True)
class StageDepthConfig(LossConfig):
    """The weights of the terms, relative to the depth error."""

    gradient: float = attrs.field(default=4.0, validator=ge(0))
    cross_entropy: float = attrs.field(default=0.1, validator=ge(0))
    uncertainty: float = attrs.field(default=0.05, validator=ge(0))
    # The weight of pixels at infinity, relative to the others.
    sky: float = attrs.field(default=0.4, validator=ge(0))


class StageDepthLoss(Loss):
    """Depth, depth gradient, cost volume and uncertainty errors of each stage of `evidence_fine`, sky included."""

    name = "stage_depth"
    Config = StageDepthConfig
    needs = frozenset({"context", STAGE_OUTPUTS})
    capturable = True

    def forward(self, record: Record) -> LossOutput:
        """Compare with the context views' true depth. The terms are zero without it."""
        true_depth = record.geometry.context_depth if record.geometry else None
        if true_depth is None:
            return LossOutput({"depth": record.prediction.new_zeros((), dtype=torch.float32)})
        planes, offset, typical_depth = (
            record.shared[f"{STAGE_OUTPUTS}/{name}"] for name in ("planes", "offset", "typical_depth")
        )
        true_depth = true_depth.flatten(0, 1).float()
        is_sky = true_depth.isposinf()
        weight = (true_depth > 0) * torch.where(is_sky, self.config.sky * (offset > 0), 1.0)
        label = -(typical_depth / true_depth.where(weight > 0, typical_depth) + offset).log().clamp(-5, 5)

        terms: dict[str, Any] = dict.fromkeys(("depth", "gradient", "uncertainty", "cross_entropy"), 0)
        estimates, metrics = _select_outputs(record.shared, "estimate"), {}
        stage_weights = [STAGE_DECAY**index for index in reversed(range(len(estimates)))]
        for index, (log_depth, log_uncertainty) in enumerate(estimates):
            stage_label, pixel_weight = _resize_labels(label, weight, log_depth.shape[-2:])
            error, stage_weight = log_depth - stage_label, stage_weights[index] / sum(stage_weights)
            magnitude, uncertainty = error.abs(), decode_uncertainty(log_uncertainty)
            robust_error = magnitude + PRECISION_GAIN * PRECISION_SCALE * (magnitude / PRECISION_SCALE).log1p()
            # The likelihood of a Laplace distribution, whose optimal scale is the mean absolute error.
            likelihood = magnitude.detach() / uncertainty + uncertainty.log()
            terms["depth"] += stage_weight * _average(robust_error, pixel_weight)
            terms["gradient"] += stage_weight * self.config.gradient * compute_gradient_error(error, pixel_weight)
            terms["uncertainty"] += stage_weight * self.config.uncertainty * _average(likelihood, pixel_weight)
            metrics[f"error_{index}"] = _average(magnitude.detach(), pixel_weight)
        metrics["inlier_fraction"] = _average((magnitude < 0.02).float(), pixel_weight)
        for logits in _select_outputs(record.shared, "logits"):
            terms["cross_entropy"] += self.config.cross_entropy * _compute_cross_entropy(
                logits, planes, label, weight
            )
        return LossOutput(terms, metrics=metrics)


def _select_outputs(shared: Mapping[str, Tensor], kind: str) -> list[Tensor]:
    return [values for name, values in shared.items() if name.startswith(f"{STAGE_OUTPUTS}/{kind}/")]


def _average(values: Tensor, weights: Tensor) -> Float[Tensor, ""]:
    return (values * weights).sum() / weights.sum().clamp_min(1)


def _sample_cells(maps: AnyMaps, size: tuple[int, ...]) -> Float[Tensor, "_image 4 _height _width"]:
    """Return four samples of `maps` in each cell of a grid of `size`, without interpolation."""
    samples = functional.interpolate(maps[:, None], (2 * size[0], 2 * size[1]), mode="nearest-exact")
    return functional.pixel_unshuffle(samples, 2)


def _resize_labels(label: AnyMaps, weight: AnyMaps, size: tuple[int, ...]) -> tuple[AnyMaps, AnyMaps]:
    """Average `label` within a surface. At a depth edge, take the foreground, which keeps thin structures."""
    if label.shape[-2:] == size:
        return label, weight
    samples = _sample_cells(label, size)
    nearest, farthest = samples.aminmax(dim=1)
    mean = functional.adaptive_avg_pool2d(label, (size[0], size[1]))
    is_smooth = (farthest - nearest < EDGE_RANGE) & ((mean - nearest).abs() < EDGE_RANGE)
    return mean.where(is_smooth, nearest), _sample_cells(weight, size).amin(1)


def _compute_cross_entropy(
    logits: Float[Tensor, "image height width plane"],
    planes: Float[Tensor, " plane"],
    label: AnyMaps,
    weight: AnyMaps,
) -> Float[Tensor, ""]:
    """Return the cross-entropy with four labels in each cell, each split linearly between its two planes."""
    samples, weights = (_sample_cells(maps, logits.shape[1:3]).movedim(1, -1) for maps in (label, weight))
    index = ((samples - planes[0]) / (planes[1] - planes[0])).clamp(0, len(planes) - 1.001)
    log_probability = logits.log_softmax(-1)
    lower, upper = (log_probability.gather(-1, index.long() + shift) for shift in (0, 1))
    return -_average(lower.lerp(upper, index.frac()), weights)
