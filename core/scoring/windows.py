"""Scores rendered windows, together with two baselines: the nearest context view and a constant depth."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.extension.dataset import Dataset
from core.extension.model import Evaluation, Metrics
from core.geometry.labels import classify_depth_labels, get_valid_depth, get_valid_normals
from core.geometry.resizing import resize_images
from core.records import LabelledViews, Record, Views, Window
from core.retrieval.covisibility import compute_baselines
from core.scoring.contact_sheet import draw_contact_sheet, draw_window_tiles
from core.scoring.metrics import compute_depth_metrics, compute_image_metrics, compute_normal_metrics

MAX_CONTACT_SHEET_WINDOWS = 8
MAX_MEDIAN_DEPTH_WINDOWS = 64


def evaluate_scenes(
    predict: Callable[[Window], Record], dataset: Dataset, split: str, indices: Sequence[int]
) -> Evaluation:
    """Return the metrics and the contact sheet of `predict` on the windows `indices` of `split`."""
    median_windows = (dataset.window(split, index) for index in _subsample(indices, MAX_MEDIAN_DEPTH_WINDOWS))
    constant_depth = _compute_median_depth(median_windows)
    drawn_indices = set(_subsample(indices, MAX_CONTACT_SHEET_WINDOWS))
    scene_rows, tile_rows, image_sizes = [], [], set()
    for index in indices:
        record = predict(dataset.window(split, index))
        rows = score_window(record, constant_depth, dataset.data.lpips)
        scene_rows.append((dataset.scene_name(split, index), rows))
        image_sizes.add((record.target.shape[-2], record.target.shape[-1]))
        if index in drawn_indices:
            tile_rows.append(draw_window_tiles(record))
    evaluation = aggregate_metrics(scene_rows)
    return attrs.evolve(evaluation, picture=draw_contact_sheet(tile_rows), image_sizes=sorted(image_sizes))


def aggregate_metrics(windows: Iterable[tuple[str, dict[str, Metrics]]]) -> Evaluation:
    """Average `windows`, pairs of a scene name and metrics by row, within each scene and then over the scenes."""
    grouped: dict[str, dict[str, list[Metrics]]] = defaultdict(lambda: defaultdict(list))
    for scene, window_rows in windows:
        for row, metrics in window_rows.items():
            grouped[row][scene].append(metrics)
    scene_means = {
        row: {scene: average_metrics(values) for scene, values in scenes.items()} for row, scenes in grouped.items()
    }
    rows = {row: metrics for row, scenes in scene_means.items() if (metrics := average_metrics(scenes.values()))}
    return Evaluation(rows, scene_means["model"])


def score_window(record: Record, constant_depth: float, lpips: bool = False) -> dict[str, Metrics]:
    """Return the metrics of `record` by row. A surface outside the volume is an error, and lowers `coverage`."""
    scene = record.require_scene()
    labels = classify_depth_labels(scene.truth, scene.state.bounds)
    true_depth = labels.depth[labels.valid_mask]
    true_normal, normal_mask = get_valid_normals(scene.truth)
    context = Views(record.require("context"), record.require("context_cameras"))
    rows = score_predicted_images(record.prediction[0], context, scene.truth, lpips)
    rows["model"] |= {
        **compute_depth_metrics(record.rendered("depth")[labels.valid_mask], true_depth),
        **compute_normal_metrics(
            record.rendered("normal").movedim(2, -1)[normal_mask], true_normal.movedim(2, -1)[normal_mask]
        ),
    }
    if len(true_depth):
        rows["model"]["coverage"] = labels.inside[labels.valid_mask].float().mean().item()
    return rows | {"constant depth": compute_depth_metrics(torch.full_like(true_depth, constant_depth), true_depth)}


def score_predicted_images(
    predicted: Float[Tensor, "view 3 height width"], context: Views, truth: LabelledViews, lpips: bool
) -> dict[str, Metrics]:
    """Return the image metrics of `predicted`, and of the `context` views nearest to the cameras of `truth`."""
    nearest = context.images[:, compute_baselines(truth.views.cameras, context.cameras)[0].argmin(1)]
    images_by_row = {"model": predicted, "nearest context view": resize_images(nearest, *predicted.shape[-2:])[0]}
    return {
        row: compute_image_metrics(images, truth.views.images[0], truth.valid_mask[0], lpips=lpips)
        for row, images in images_by_row.items()
    }


def average_metrics(rows: Iterable[Metrics]) -> Metrics:
    """Return the mean of each metric over those `rows` that have it."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}


def _compute_median_depth(windows: Iterable[Window]) -> float:
    labels = (get_valid_depth(window.target) for window in windows)
    return torch.cat([depth[valid_mask] for depth, valid_mask in labels]).median().item()


def _subsample(indices: Sequence[int], limit: int) -> Sequence[int]:
    return indices[:: -(-len(indices) // limit)]
