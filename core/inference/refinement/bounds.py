"""Ties optimized Gaussians to their seeds: the box that each may move in, and the state that records the change."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from core.inference.evidence_values import GATE_FLOOR, RESIDUAL_BOUND, quantize_fraction, round_to_half
from core.inference.refinement.seeding import Seeds
from core.records import COLOR_MARGIN, Cameras, Volume, compute_gate
from core.states.gaussian.evidence import HARMONICS_UNIT, LOG_SCALE_UNIT, QUATERNION_UNIT, GaussianEvidence
from core.states.gaussian.layout import COLOR, HARMONICS, LOG_SCALE, Gaussians
from core.states.gaussian.state import OPACITY_SHARPNESS, GaussianState

Channels = Float[Tensor, "channel gaussian"]


def round_seeds(seeds: Seeds) -> Seeds:
    """Round everything but the positions to values that a state file stores in half precision."""
    channels = torch.cat([seeds.channels[:LOG_SCALE], round_to_half(seeds.channels[LOG_SCALE:])])
    uncertainty, position_unit = (
        round_to_half(seeds.uncertainty),
        round_to_half(seeds.position_unit.clamp_min(1e-4)),
    )
    return Seeds(channels, quantize_fraction(seeds.confidence), uncertainty, seeds.footprint, position_unit)


def compute_limits(seeds: Seeds, channel_count: int) -> tuple[Channels, Channels]:
    """Return the lowest and highest value of each channel: the base -+ gate * bound * unit."""
    base, units = _get_base_and_units(seeds, channel_count)
    radius = RESIDUAL_BOUND * compute_gate(seeds.confidence, GATE_FLOOR) * units
    lower, upper = base - radius, base + radius
    lower[COLOR:HARMONICS].sigmoid_()
    upper[COLOR:HARMONICS].sigmoid_()
    return lower, upper


def build_state(
    channels: Channels,
    seeds: Seeds,
    provenance: Float[Tensor, "slot gaussian"],
    provenance_indices: Int[Tensor, "slot gaussian"],
    volume: Volume,
    context_cameras: Cameras,
    backdrop: int,
) -> GaussianState:
    """Express the optimized `channels` as `seeds` plus gated residuals. Confidence needs two views' provenance."""
    confidence = seeds.confidence * ((provenance > 0).sum(0) > 1)
    gate, (base, units) = compute_gate(confidence, GATE_FLOOR), _get_base_and_units(seeds, len(channels))
    change = channels - base
    change[COLOR:HARMONICS] = channels[COLOR:HARMONICS].logit(COLOR_MARGIN / 8) - base[COLOR:HARMONICS]
    residual = Gaussians.from_channels(
        round_to_half((change / (gate * units)).clamp(-RESIDUAL_BOUND, RESIDUAL_BOUND))
    )
    seed = Gaussians.from_channels(seeds.channels)
    evidence = GaussianEvidence(
        confidence=confidence[None],
        unknown_probability=1 - confidence[None],
        provenance=provenance[None],
        provenance_indices=provenance_indices[None],
        gate=gate[None],
        base_density_logits=seed.opacity_logit / OPACITY_SHARPNESS,
        base_color=seed.color[None],
        base_position=seed.position[None],
        base_log_scale=seed.log_scale[None],
        base_quaternion=seed.quaternion[None],
        position_unit=seeds.position_unit[None],
        density_residual=residual.opacity_logit,
        color_logit_residual=residual.color[None],
        position_residual=residual.position[None],
        log_scale_residual=residual.log_scale[None],
        quaternion_residual=residual.quaternion[None],
        harmonics_residual=residual.harmonics[None],
    )
    return GaussianState(
        volume,
        evidence.compute_density_logits(),
        evidence.compute_color(),
        **evidence.compute_fields(),
        uncertainty=seeds.uncertainty[None],
        backdrop=backdrop,
        evidence=evidence,
        context_cameras=context_cameras,
    )


def _get_base_and_units(seeds: Seeds, channel_count: int) -> tuple[Channels, Channels]:
    """Return the base, with its color as logits, and the change of each channel for a residual of 1."""
    base = torch.cat([seeds.channels, seeds.channels.new_zeros(channel_count - HARMONICS, len(seeds.confidence))])
    base[COLOR:HARMONICS] = base[COLOR:HARMONICS].logit()
    units = torch.empty_like(base)
    units[:LOG_SCALE] = seeds.position_unit
    values = (LOG_SCALE_UNIT, QUATERNION_UNIT, OPACITY_SHARPNESS, 1.0, HARMONICS_UNIT)
    for field, value in zip(Gaussians.from_channels(units)[1:], values, strict=True):
        field[:] = value
    return base, units
