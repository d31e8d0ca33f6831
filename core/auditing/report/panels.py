"""The report's images of views and volumes."""

import attrs
from jaxtyping import Float
from PIL.Image import Image
from torch import Tensor

from core.auditing.calibration import predict_color_error
from core.auditing.completion import render_evidence
from core.auditing.context import RenderedView, Sample
from core.geometry.labels import get_valid_depth
from core.io.images import colorize_depth, colorize_fraction, colorize_normal, to_pil_image
from core.records import SceneState, Window
from core.rendering.renderer import render
from core.rendering.support import colorize_support

# Images by caption.
Panels = dict[str, Image]

# The errors at the top of the color scale.
MAX_COLOR_ERROR, MAX_DEPTH_ERROR = 0.3, 0.5
SLICE_BACKGROUND = 0.08


def draw_support(view: RenderedView) -> Image:
    """Return the support of the first camera of `view`, over its rendering."""
    return colorize_support(view.rendering.require("support")[0, 0], over=view.rendering.require("rgb")[0, 0])


def draw_view_panels(view: RenderedView) -> dict[str, Panels]:
    """Return panels of the first camera of `view`, and of its errors if it has a target, in titled groups."""
    rendering, far_depth = view.rendering, _compute_far_depth(view)
    rgb, depth, normal = (rendering.require(name)[0, 0] for name in ("rgb", "depth", "normal"))
    images, errors = {"rendering": to_pil_image(rgb)}, {}
    geometry = {
        "rendered depth": colorize_depth(depth, far_depth),
        "rendered normals": colorize_normal(normal, view.cameras.rotation[0, 0]),
    }
    if rendering.support is not None:
        images["support"] = draw_support(view)
        images["confidence"] = colorize_fraction(rendering.require("confidence")[0, 0], over=rgb)
    if isinstance(view, Sample):
        # Masked pixels are not part of the scene, and may be private.
        images = {
            "photograph": to_pil_image(view.target.views.images[0, 0] * view.target.valid_mask[0, 0])
        } | images
        errors[f"color error, 0 to {MAX_COLOR_ERROR}"] = view.compute_color_error() / MAX_COLOR_ERROR
        if rendering.support is not None:
            errors["predicted color error"] = predict_color_error(rendering) / MAX_COLOR_ERROR
        true_depth, valid_mask = get_valid_depth(view.target)
        if valid_mask.any():
            geometry = {"true depth": colorize_depth((true_depth * valid_mask)[0, 0], far_depth)} | geometry
            errors[f"relative depth error, 0 to {MAX_DEPTH_ERROR}"] = view.compute_depth_error() / MAX_DEPTH_ERROR
    if rendering.uncertainty is not None:
        errors[f"expected relative depth error, 0 to {MAX_DEPTH_ERROR}"] = rendering.uncertainty / MAX_DEPTH_ERROR
    error_panels = {caption: colorize_fraction(values[0, 0]) for caption, values in errors.items()}
    return {"Image and support": images, "Geometry": geometry, "Errors": error_panels}


def draw_window_panels(window: Window, sample: Sample) -> dict[str, Panels]:
    """Return panels of the context views of `window`, of its first target, and of the evidence there."""
    context = {f"view {index}": to_pil_image(image) for index, image in enumerate(window.context.images[0])}
    groups, state = {"Context views": context} | draw_view_panels(sample), sample.state
    if state.evidence is None:
        return groups
    rgb, evidence_only = sample.rendering.require("rgb")[0, 0], render_evidence(sample)
    # The renderer composites whichever field is stored as the confidence.
    gate_state = attrs.evolve(state, evidence=attrs.evolve(state.evidence, confidence=state.evidence.gate))
    gate = render(gate_state, sample.cameras, ["confidence"]).require("confidence")[0, 0]
    provenance = render(state, sample.cameras, ["provenance"]).require("provenance")[0, 0]
    return groups | {
        "Evidence without completion": {
            "evidence only": to_pil_image(evidence_only.require("rgb")[0, 0]),
            "evidence-only depth": colorize_depth(evidence_only.require("depth")[0, 0], _compute_far_depth(sample)),
            "completion gate": colorize_fraction(gate, over=rgb),
        },
        "Provenance": {
            f"from view {index}": colorize_fraction(weight, over=rgb) for index, weight in enumerate(provenance)
        },
    }


def draw_volume_slices(state: SceneState) -> dict[str, list[Image]]:
    """Return horizontal slices of the volume from top to bottom, with the cameras looking up the image."""

    def split_slices(grid: Float[Tensor, "*channel x y z"]) -> tuple[Tensor, ...]:
        return grid.transpose(-3, -1).flip(-3).unbind(-2)

    def rasterize_opacity(variant: SceneState) -> Float[Tensor, "1 x y z"]:
        return variant.rasterize_to_grid(variant.compute_site_opacity(variant.density_logits))

    def draw_color(variant: SceneState) -> list[Image]:
        color = variant.rasterize_to_grid(variant.color[0]) - SLICE_BACKGROUND
        return [
            to_pil_image(image) for image in split_slices(SLICE_BACKGROUND + rasterize_opacity(variant) * color)
        ]

    def draw_fraction(grid: Float[Tensor, "1 x y z"]) -> list[Image]:
        return [colorize_fraction(image) for image in split_slices(grid[0])]

    slices = {"completed": draw_color(state), "opacity": draw_fraction(rasterize_opacity(state))}
    if state.evidence:
        slices["evidence only"] = draw_color(state.without_completion())
        slices["confidence"] = draw_fraction(state.rasterize_to_grid(state.evidence.confidence))
    return slices


def _compute_far_depth(view: RenderedView) -> float:
    """Return the end of the depth color scale. A quantile keeps a distant background from compressing it."""
    return 1.25 * float(view.rendering.require("depth")[0, 0].flatten()[::7].quantile(0.95))
