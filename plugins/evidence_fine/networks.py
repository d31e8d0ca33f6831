"""The learned stages, which turn the plane sweep into one depth for each pixel."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from core.devices import get_cached_constant
from core.networks import RefinementBlock
from core.precision import full_precision
from plugins.evidence_fine.consistency_features import HYPOTHESIS_COUNT
from plugins.evidence_fine.cost_volume import soft_clip
from plugins.evidence_fine.feature_matching import FEATURE_CHANNELS
from plugins.evidence_fine.layers import Features, Head, Stem, UNet, to_channels_last, upsample_features
from plugins.evidence_fine.plane_fitting import fit_planes
from plugins.evidence_fine.pyramid import COLOR_EDGE_COST, DISTANCE_COST, IMAGE_FEATURE_COUNT, PyramidLevel
from plugins.evidence_fine.view_graph import AnyMaps

# A refinement can copy `log_depth` from the eight neighbors at this distance, which sharpens an upsampled map.
NEIGHBOR_DISTANCE = 2
MAX_LOG_DEPTH = 5.0
# The logarithms of the bilinear weights of a 3x3 window along one axis, for the first of two upsampled pixels.
BILINEAR_LOGITS = (-1.4, -0.3, -5.0)


class DepthEstimate(NamedTuple):
    """`log_depth`, the network's measure of its error, and the hidden features that both were predicted from."""

    log_depth: AnyMaps
    log_uncertainty: AnyMaps
    hidden_features: Features | None = None


class FeatureExtractor(nn.Module):
    """Computes unit-length matching features at half the resolution of an image."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(6, widths[0], 4, stride=2, padding=1, padding_mode="replicate"),
            UNet(widths),
            nn.SiLU(),
            nn.Conv2d(widths[0], FEATURE_CHANNELS, 1),
        )

    def forward(
        self, images: Float[Tensor, "image 3 height width"]
    ) -> Float[Tensor, "image half_height half_width 16"]:
        """Encode RGB and its high-pass logarithm, which does not depend on the exposure."""
        log_images = (images + 0.05).log()
        high_pass = log_images - upsample_features(functional.avg_pool2d(log_images, 4), images.shape[-2:])
        features = self.layers(to_channels_last(torch.cat([soft_clip(16 * high_pass), images - 0.5], 1)))
        return functional.normalize(features.movedim(1, -1).float(), dim=-1, eps=1e-6)


class CostAggregation(nn.Module):
    """A 3D network over each cost volume, which corrects the logits of its planes."""

    def __init__(self, input_count: int, channels: int, inner_channels: int, *, has_head_bias: bool) -> None:
        super().__init__()
        self.stem = Stem(input_count, channels)
        self.guide = nn.Conv2d(IMAGE_FEATURE_COUNT, channels, 4, stride=2, padding=1)
        self.blocks = RefinementBlock(channels, inner_channels, 4)
        # A bias cancels in the softmax, so it is never trained. It exists only where a checkpoint may index
        # optimizer state by the position of its parameters.
        self.head = Head(channels, 1, bias=has_head_bias)
        if has_head_bias:
            self.head.bias.requires_grad_(False)
        self.register_load_state_dict_pre_hook(_ignore_stored_head_bias)

    def forward(
        self,
        half: PyramidLevel,
        logits: Float[Tensor, "image height width plane"],
        inputs: Float[Tensor, "image input height width plane"],
    ) -> Float[Tensor, "image height width plane"]:
        """Return corrected `logits`, at quarter size."""
        guide = self.guide(to_channels_last(half.image_features))
        corrected: Tensor = logits + 4 * self.head(self.blocks(self.stem(inputs) + guide[..., None]))[:, 0]
        return corrected


def _ignore_stored_head_bias(module: CostAggregation, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    weights.pop(f"{prefix}head.bias", None)
    if module.head.bias is not None:
        weights[f"{prefix}head.bias"] = module.head.bias.detach()


class DepthRefinement(nn.Module):
    """Selects among depth hypotheses and neighbors, then moves the result towards locally fitted planes."""

    def __init__(self, input_count: int, hidden_channels: int, widths: Sequence[int], proposal_count: int) -> None:
        super().__init__()
        self.stem = Stem(input_count, widths[0])
        self.carry = nn.Conv2d(hidden_channels, widths[0], 1) if hidden_channels else None
        self.blocks = UNet(widths)
        self.head, self.plane_head = Head(widths[0], HYPOTHESIS_COUNT + proposal_count + 9), Head(widths[0], 7)

    def forward(
        self,
        level: PyramidLevel,
        estimate: DepthEstimate,
        offsets: Float[Tensor, "image hypothesis height width"],
        inputs: Float[Tensor, "image input height width"],
    ) -> DepthEstimate:
        """Refine an `estimate` at the size of `level`. Its hidden features may be smaller."""
        log_depth, log_uncertainty, hidden_features = estimate
        features = self.stem(inputs)
        if self.carry and hidden_features is not None:
            features = features + upsample_features(self.carry(to_channels_last(hidden_features)), level.size)
        features = self.blocks(features)

        logits, coefficients = self.head(features).contiguous().split([offsets.shape[1], 9], 1)
        neighbors = _list_neighbors(log_depth.detach(), NEIGHBOR_DISTANCE)
        center = neighbors.pop(4)
        moves = [*(neighbor - center for neighbor in neighbors), _exp_bounded(log_uncertainty.detach() - 2.5)]
        log_depth = log_depth + ((3 * logits).softmax(1) * offsets).sum(1)
        log_depth = (log_depth + (coefficients * torch.stack(moves, 1)).sum(1)).clamp(-MAX_LOG_DEPTH, MAX_LOG_DEPTH)

        outputs = self.plane_head(features).contiguous()
        weight_logit, blend_logit, uncertainty_change = outputs[:, :3].unbind(1)
        color_gain, distance_gain = _exp_bounded(2 * outputs[:, 3:]).chunk(2, 1)
        edge_costs = (
            COLOR_EDGE_COST * level.color_edges * color_gain + DISTANCE_COST / level.size[1] * distance_gain
        )
        fitted = fit_planes(log_depth, _exp_bounded(3 * weight_logit - 2 * log_uncertainty), edge_costs)
        log_depth = log_depth.lerp(fitted, (2 * blend_logit + log_uncertainty).sigmoid())
        return DepthEstimate(log_depth, log_uncertainty + uncertainty_change, features)


class ConvexUpsampler(nn.Module):
    """Doubles the resolution with convex weights over 3x3 windows (Teed and Deng, RAFT, 2020), guided by color."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # For each of four output pixels: nine logits, the weight of the color distance and an uncertainty change.
        self.head = Head(channels, 4 * 11)
        self.register_load_state_dict_pre_hook(_keep_absent_weights)

    @full_precision
    def forward(
        self,
        estimate: DepthEstimate,
        images: Float[Tensor, "image 3 height width"],
        double_size_images: Float[Tensor, "image 3 double_height double_width"],
    ) -> DepthEstimate:
        """Upsample an `estimate` from the size of `images`. Its hidden features keep their size."""
        outputs = self.head(estimate.hidden_features).contiguous().unflatten(1, (11, 4))
        colors = functional.pixel_unshuffle(double_size_images, 2).unflatten(1, (3, 4))
        distance = torch.stack(
            [(colors - color[:, :, None]).abs().sum(1) for color in _list_neighbors(images, 1)], 1
        )
        prior = get_cached_constant(_compute_bilinear_logits(), images).view(9, 4, 1, 1)
        weights = (prior + 4 * outputs[:, :9] - 4 * _exp_bounded(2 * outputs[:, 9:10]) * distance).softmax(1)
        depth_window, uncertainty_window = (
            torch.stack(_list_neighbors(maps, 1), 1)[:, :, None] for maps in estimate[:2]
        )
        log_depth = (weights * depth_window).sum(1)
        # Mixing two surfaces adds to the error.
        deviation = (weights * (depth_window - log_depth[:, None]).abs()).sum(1).detach()
        log_uncertainty = (weights.detach() * uncertainty_window).sum(1) + outputs[:, 10]
        log_uncertainty = log_uncertainty.logaddexp((5 * deviation + 1e-4).log())
        log_depth, log_uncertainty = (
            functional.pixel_shuffle(maps, 2)[:, 0] for maps in (log_depth, log_uncertainty)
        )
        return DepthEstimate(log_depth, log_uncertainty, estimate.hidden_features)


def _keep_absent_weights(module: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Let a cascade start from a run without one. An untrained upsampler is a joint bilateral filter."""
    for name, values in module.state_dict(prefix=prefix).items():
        weights.setdefault(name, values)


def _compute_bilinear_logits() -> tuple[float, ...]:
    by_parity = (BILINEAR_LOGITS, BILINEAR_LOGITS[::-1])
    return tuple(
        rows[row] + columns[column]
        for row, column in product(range(3), repeat=2)
        for rows, columns in product(by_parity, repeat=2)
    )


def _list_neighbors(maps: Float[Tensor, "*image height width"], distance: int) -> list[Tensor]:
    """Return the nine maps that are shifted by -`distance`, 0 or `distance` along each axis, row by row."""
    (height, width), padded = maps.shape[-2:], functional.pad(maps, (distance,) * 4, mode="replicate")
    shifts = product((0, distance, 2 * distance), repeat=2)
    return [padded[..., row : row + height, column : column + width] for row, column in shifts]


def _exp_bounded(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Return an exponential whose exponent saturates at -5 and 5."""
    return (5 * (values / 5).tanh()).exp()
