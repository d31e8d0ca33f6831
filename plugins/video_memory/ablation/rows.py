"""The config changes that define each row of the ablation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from core.config import RunConfig, merge_mappings
from plugins.video_memory.denoiser import PATCH
from plugins.video_memory.model import VideoMemory

BASELINE, UNCERTAINTY, SPATIAL = "baseline", "uncertainty", "spatial_baseline"
MEMORY_GRID = [3, 4]
# These terms are logarithms of order 1, some ten times the denoising term, and must not dominate it.
LOG_TERM_WEIGHT = 0.02
# A combination includes only the better row of each set: opposite weightings, and a row with its own reference.
MUTUALLY_EXCLUSIVE_ROWS = ({"a_precision", "a_hard"}, {SPATIAL, "f_attention"})


class Row(NamedTuple):
    """The `changes` to the baseline's config, and the name of the `reference` row that it is compared with."""

    changes: Mapping[str, Any]
    reference: str = BASELINE


def build_method_rows(base: RunConfig, model: VideoMemory) -> dict[str, Row]:
    """Return the baseline and each method, sized for the base run's model and chunks."""
    uncertainty = {"retrieval_uncertainty": {"source": "model"}}
    memory, two_chunks = {"options": {"memory_grid": MEMORY_GRID}}, 2 * base.data.target_views
    # Context is retrieved by overlap, so the default thresholds would yield almost no negatives.
    contrastive = {"positive_overlap": 0.7, "negative_overlap": 0.5}
    contrastive |= {"weight": LOG_TERM_WEIGHT, "features": model.denoiser.width}
    dropout = {"tokens": 0.1, "patch": PATCH * model.codec.layout.spatial}
    return {
        BASELINE: Row({}),
        UNCERTAINTY: Row({"losses": uncertainty}),
        "a_precision": Row({"losses": uncertainty | {"reweight_precision": {}}}),
        "a_hard": Row({"losses": uncertainty | {"reweight_hard": {}}}),
        "b_anchor": Row({"losses": {"anchor_consistency": {}}}),
        "c_contrastive": Row({"losses": {"contrastive_readout": contrastive}}),
        "d_curriculum": Row(
            {"sampler": {"curriculum": {"select": "overlap", "last_gap": two_chunks, "revisit_age": two_chunks}}}
        ),
        "e_degradation": Row({"transforms": {"context_dropout": dropout, "context_noise": {}}}),
        SPATIAL: Row(memory),
        "f_attention": Row(memory | {"losses": {"readout_attention": {"weight": LOG_TERM_WEIGHT}}}, SPATIAL),
        "reprojection_weight": Row({"losses": {"reprojection_weight": {}}}),
    }


def build_combined_rows(rows: Mapping[str, Row], errors: Mapping[str, float]) -> dict[str, Row]:
    """Combine the two `rows` with the lowest `errors`, and all rows with a lower error than the baseline."""
    ranked = sorted(rows.keys() - {BASELINE, UNCERTAINTY}, key=lambda name: (errors[name], name))
    for exclusive_rows in MUTUALLY_EXCLUSIVE_ROWS:
        ranked.remove(max(exclusive_rows, key=ranked.index))
    improving_rows = [name for name in ranked if errors[name] < errors[BASELINE]]
    return {
        "+".join(names): Row(merge_mappings(*(rows[name].changes for name in names)))
        for names in (ranked[:2], improving_rows)
        if len(names) > 1
    }
