"""Exports a state as 3D Gaussian splats, in the standard PLY layout or as SPZ."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Float64, UInt8

from core.errors import UserError
from core.export.filtering import EvidenceFilter, measure_support
from core.export.local_origin import select_local_origin
from core.export.ply import name_columns, write_ply
from core.export.view_selection import select_first_item
from core.extras import import_extra
from core.io import write_output_file
from core.records import SceneState
from core.records.rendering import Support

# Keeps the logit of an opacity finite.
OPACITY_EPSILON = 1e-6
# SPZ stores a position as a signed 24-bit fixed-point number, and a log scale as a byte with this range.
SPZ_POSITION_BITS, SPZ_MIN_LOG_SCALE, SPZ_MAX_LOG_SCALE = 23, -10, 5.9
MAX_CLAMPED_FRACTION = 0.01


class SplatExport(NamedTuple):
    """The number of splats in a file, and the world position of its origin, which is usually zero."""

    splat_count: int
    origin: Float64[np.ndarray, "3"]


class _EncodedSplats(NamedTuple):
    """Splats in the parameterization that both formats store."""

    means: Float[np.ndarray, "splat 3"]
    log_scales: Float[np.ndarray, "splat 3"]
    quaternions: Float[np.ndarray, "splat 4"]
    opacity_logits: Float[np.ndarray, " splat"]
    harmonics: Float[np.ndarray, "splat coefficient 3"]
    confidence: Float[np.ndarray, " splat"] | None
    support: UInt8[np.ndarray, " splat"] | None


@torch.no_grad()
def export_splats(
    state: SceneState, path: str | Path, *, min_confidence: float = 0, min_support: int = 0
) -> SplatExport:
    """Write the first batch item of `state` to a .ply or .spz `path`, in the axes and units of its input.

    Splats are dropped if they are below `min_confidence`, in [0, 1], or below `min_support`: 1 is observed,
    2 is triangulated. Add the returned `origin` to the file's positions to get world coordinates.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".ply", ".spz"):
        raise UserError(f"The output {path} must end in .ply or .spz to hold splats.")
    with write_output_file(path) as staged_path:
        splats = _encode_splats(select_first_item(state), EvidenceFilter(min_confidence, min_support))
        origin = select_local_origin(splats.means)
        splats = splats._replace(means=splats.means - origin)
        if suffix == ".ply":
            _write_splat_ply(staged_path, splats, origin)
        else:
            _write_spz(staged_path, splats)
    return SplatExport(len(splats.means), origin)


def _encode_splats(state: SceneState, evidence_filter: EvidenceFilter) -> _EncodedSplats:
    evidence_filter.validate(state)
    splats = state.to_splats()
    if splats is None:
        raise UserError(f"A {type(state).__name__} cannot be converted to splats. Export a mesh without --splats.")
    means = splats.means[0].numpy()
    confidence = None if splats.confidence is None else splats.confidence[0].numpy()
    support = measure_support(state, means, confidence)
    background_mask = state.get_background_mask()[0].numpy()
    if support is not None and len(background_mask) == len(support):
        support[background_mask] = Support.UNOBSERVED
    encoded = _EncodedSplats(
        means,
        splats.scales[0].clamp_min(torch.finfo(torch.float32).tiny).log().numpy(),
        splats.quaternions[0].numpy(),
        splats.opacities[0].logit(OPACITY_EPSILON).numpy(),
        splats.harmonics[0].numpy(),
        confidence,
        support,
    )
    mask = evidence_filter.compute_mask(len(means), confidence, support)
    evidence_filter.require_nonempty(int(mask.sum()))
    return _EncodedSplats._make(None if values is None else values[mask] for values in encoded)


def _write_splat_ply(path: Path, splats: _EncodedSplats, origin: Float64[np.ndarray, "3"]) -> None:
    def number_columns(prefix: str, values: np.ndarray) -> dict[str, np.ndarray]:
        return name_columns((f"{prefix}_{index}" for index in range(values.shape[1])), values)

    properties = {
        **name_columns(("x", "y", "z"), splats.means),
        **name_columns(("nx", "ny", "nz"), np.zeros_like(splats.log_scales)),
        **number_columns("f_dc", splats.harmonics[:, 0]),
        # All coefficients of red come first, then those of green and of blue.
        **number_columns("f_rest", np.hstack([splats.harmonics[:, 1:, channel] for channel in range(3)])),
        "opacity": splats.opacity_logits,
        **number_columns("scale", splats.log_scales),
        **number_columns("rot", splats.quaternions),
        "confidence": splats.confidence,
        "support": splats.support,
    }
    # Many splat readers assume that every property is float32.
    columns = {
        name: values.astype(np.float32, copy=False) for name, values in properties.items() if values is not None
    }
    write_ply(path, columns, comments=[f"origin {' '.join(map(str, origin))}"] if origin.any() else [])


def _write_spz(path: Path, splats: _EncodedSplats) -> None:
    gsply = import_extra("gsply", "spz")
    # The smallest scale of a flat splat may be clamped without a visible change.
    largest_log_scales = splats.log_scales.max(1)
    clamped_fraction = ((largest_log_scales < SPZ_MIN_LOG_SCALE) | (largest_log_scales > SPZ_MAX_LOG_SCALE)).mean()
    fractional_bits = SPZ_POSITION_BITS - max(0, int(np.frexp(np.abs(splats.means).max())[1]))
    if clamped_fraction > MAX_CLAMPED_FRACTION or fractional_bits < 1:
        raise UserError(
            f"SPZ holds scales from {np.exp(SPZ_MIN_LOG_SCALE):.1e} to {np.exp(SPZ_MAX_LOG_SCALE):.0f} world units "
            f"and positions up to {2 ** (SPZ_POSITION_BITS - 1):,}. This state exceeds that, so export a .ply file."
        )
    data = gsply.GSData(
        means=splats.means,
        scales=splats.log_scales,
        quats=splats.quaternions,
        opacities=splats.opacity_logits,
        sh0=splats.harmonics[:, 0],
        shN=splats.harmonics[:, 1:],
    )
    gsply.write_spz(path, data, fractional_bits=fractional_bits)
