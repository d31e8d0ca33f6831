"""The evaluation of a video model, as reported by `core eval`."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from scipy.stats import spearmanr

from core.extension import Dataset, Evaluation, Metrics, VideoDataset
from core.randomness import fork_seeded_rng
from core.scoring import aggregate_metrics
from plugins.video_memory.flow_model import FlowModel
from plugins.video_memory.heat_maps import HEAT_MAPS, draw_tails
from plugins.video_memory.revisit_metrics import (
    MODEL_ROW,
    RevisitTail,
    TokenErrors,
    compute_token_errors,
    generate_revisit_tail,
    score_tail,
)
from plugins.video_memory.rollout_metrics import score_loops, score_replay

PLOTTED_WINDOW_COUNT = 8


def evaluate_video(
    model: FlowModel, dataset: Dataset, split: str, indices: Sequence[int], advance: Callable[[], None]
) -> Evaluation:
    """Average each metric over the windows of a scene, then over scenes. Replay needs a `VideoDataset`."""
    scores, token_errors = [], []
    tails: list[RevisitTail] = []
    for index in indices:
        window = dataset.window(split, index)
        tail = generate_revisit_tail(model, window, index)
        rows = score_tail(tail, lpips=dataset.data.lpips)
        with fork_seeded_rng(0, index, "roll-outs"):
            if isinstance(dataset, VideoDataset):
                rows |= score_replay(model, dataset.clip(split, index), dataset.data)
            rows |= score_loops(model, window.context.select([0]), dataset.data)
        scores.append((dataset.scene_name(split, index), rows))
        token_errors.append(compute_token_errors(model, window, index))
        if len(tails) < PLOTTED_WINDOW_COUNT:
            tails.append(tail)
        advance()

    summary = aggregate_metrics(scores)
    # The rows of offset returns can first occur in any window, but are listed after the rows of the tail.
    rows = dict(sorted(summary.rows.items(), key=lambda row: (":" in row[0], "offset" not in row[0])))
    correlations = compute_rank_correlations(token_errors)
    rows[MODEL_ROW] |= correlations
    plotted_errors, map_names = (
        token_errors[: len(tails)],
        [name for name in HEAT_MAPS if correlations or name != "um"],
    )
    images = {name.replace(" ", "_"): draw_tails(tails, plotted_errors, [name]) for name in map_names}
    return Evaluation(rows, summary.scenes, draw_tails(tails, plotted_errors, map_names), images)


def compute_rank_correlations(token_errors: Sequence[TokenErrors]) -> Metrics:
    """Return the Spearman correlation of predicted and actual token error, over all windows and within each.

    The result is empty for an untrained head, whose output is constant.
    """
    pairs = [
        (errors.log_error.flatten(), errors.error.flatten())
        for errors in token_errors
        if errors.log_error.max() > errors.log_error.min()
    ]
    if not pairs:
        return {}
    return {
        "um_spearman": float(spearmanr(*map(torch.cat, zip(*pairs, strict=True))).statistic),
        "um_spearman_within": fmean(spearmanr(*pair).statistic for pair in pairs),
    }
