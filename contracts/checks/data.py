"""Checks of data sets and capture readers."""

from contextlib import suppress
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from contracts.adapters.data import DEFAULT_DATA_CONFIG, DataAdapter
from contracts.assertions import require_close, require_close_records
from contracts.outcomes import CannotRun, define_check, require
from core.captures import load_views
from core.config import DataConfig
from core.errors import UserError
from core.extension import ALL, TRAIN, VALIDATION, Dataset
from core.geometry import get_valid_depth, project, sample_images, unproject
from core.records import Views, Window, concatenate_records

WINDOWS_PER_SPLIT = 4
PORTRAIT_DATA_CONFIG = DataConfig(context_views=2, target_views=1, image_size=(24, 17), train_target_size=(9, 8))


def _load_windows(dataset: Dataset, split: str) -> list[Window]:
    return [dataset.window(split, index) for index in dataset.spread(split, WINDOWS_PER_SPLIT)]


def _get_image_bytes(views: Views) -> set[bytes]:
    return {image.numpy().tobytes() for image in views.images[0]}


@define_check(
    "valid_windows",
    "dataset",
    fix="Take view counts and sizes from self.data, scale images to [0, 1], and resize cameras too.",
)
def check_valid_windows(adapter: DataAdapter) -> None:
    """The train and validation splits serve valid windows of the requested sizes, which form a batch."""
    for data in (DEFAULT_DATA_CONFIG, PORTRAIT_DATA_CONFIG):
        with adapter.open_datasets(data) as (dataset,):
            for split in (TRAIN, VALIDATION):
                windows = _load_windows(dataset, split)
                batch = concatenate_records(windows).validate()
                actual = (*batch.context.images.shape, *batch.target.views.images.shape[-2:])
                expected = (len(windows), data.context_views, 3, *data.image_size, *data.target_size(split))
                require(
                    actual == expected,
                    f"in '{split}', the context's shape and the target's size are {actual}, not {expected}",
                )


@define_check(
    "repeatable_windows",
    "dataset",
    fix="Key all randomness by the split and the index, with core.randomness.generator.",
)
def check_repeatable_windows(adapter: DataAdapter) -> None:
    """A split and an index give the same window in any instance, whatever was read or modified before."""
    with adapter.open_datasets(count=2) as (first, second):
        expected = first.window(TRAIN, 0).map(torch.clone)
        for window in _load_windows(second, TRAIN):
            window.context.images.zero_()
        require_close_records(second.window(TRAIN, 0), expected, "on a second read")


@define_check(
    "disjoint_splits",
    "dataset",
    fix="Split by scene or by frame before forming windows, and exclude targets from their context.",
)
def check_disjoint_splits(adapter: DataAdapter) -> None:
    """No target is in its own window's context, and no held-out target appears in another split."""
    with adapter.open_datasets() as (dataset,):
        splits = {
            name: _load_windows(dataset, name) for name, size in dataset.sizes().items() if size and name != ALL
        }
    target_images, all_images = {}, {}
    for split, windows in splits.items():
        pairs = [(_get_image_bytes(window.target.views), _get_image_bytes(window.context)) for window in windows]
        require(
            not any(target & context for target, context in pairs),
            f"a window of '{split}' has its target as context",
        )
        target_images[split] = set().union(*(target for target, _ in pairs))
        all_images[split] = target_images[split].union(*(context for _, context in pairs))
    for first, second in combinations(sorted(splits, key=lambda name: name != TRAIN), 2):
        require(not target_images[second] & all_images[first], f"a target of '{second}' also appears in '{first}'")


@define_check(
    "sealed_splits_stay_closed",
    "dataset",
    fix="Raise core.UserError for a sealed split everywhere but inside `unseal`.",
)
def check_sealed_splits(adapter: DataAdapter) -> None:
    """A sealed split serves no window or camera, and has size 0."""
    for split in sorted(adapter.plugin.sealed_splits):
        with adapter.open_datasets() as (dataset,):
            for method in (dataset.window, dataset.sequence, dataset.window_with_altered_targets):
                with suppress(UserError):
                    require(method(split, 0) is None, f"{method.__name__} served the sealed split '{split}'")
            require(not dataset.sizes().get(split), f"the sealed split '{split}' is listed as having windows")


@define_check(
    "geometry_matches_pictures",
    "dataset",
    fix="Convert to camera-to-world poses with OpenCV axes, and to planar depth in the poses' units.",
)
def check_photo_consistency(adapter: DataAdapter) -> None:
    """Target pixels, unprojected by their depth, project onto the same colors in the context views."""
    with adapter.open_datasets() as (dataset,):
        window = concatenate_records(_load_windows(dataset, VALIDATION))
    depth, valid_mask = get_valid_depth(window.target)
    if not valid_mask.any():
        raise CannotRun("its windows have no depth")
    colors = window.target.views.images.transpose(1, 2).flatten(2)[:, None]

    def compute_color_error(depth_scale: float) -> float:
        points = unproject(window.target.views.cameras, depth * depth_scale).movedim(2, -1).flatten(1, 3)
        uv, _, in_frustum_mask = project(window.context.cameras, points)
        error = (sample_images(window.context.images, uv.float()) - colors).abs().mean(2)
        return float(error[in_frustum_mask & valid_mask.flatten(1)[:, None]].clamp(max=0.1).mean())

    error, scaled_error = compute_color_error(1), min(compute_color_error(0.6), compute_color_error(1.7))
    require(
        error < 0.9 * scaled_error,
        f"the color error is {error:.3f} at the labelled depth and {scaled_error:.3f} at a scaled one",
    )


@define_check(
    "example_round_trip",
    "reader",
    fix="Convert to camera-to-world poses with OpenCV axes, and put pixel centers at +0.5.",
)
def check_example_round_trip(adapter: DataAdapter) -> None:
    """A reader recognizes its own example but not an empty directory, and returns the same cameras and images."""
    with adapter.write_example() as (path, expected), TemporaryDirectory() as empty_directory:
        require(not adapter.plugin.recognises(Path(empty_directory)), "it recognizes an empty directory")
        if path is None:
            raise CannotRun("it has no write_example")
        require(adapter.plugin.recognises(path), "it does not recognize its example")
        cameras = expected.views.cameras
        actual = load_views(adapter.plugin().read(path).frames, (cameras.height, cameras.width)).validate()
    require_close_records(actual.cameras, cameras, "after reading", 1e-4)
    require_close({"images": actual.images}, {"images": expected.views.images}, "after reading", 0.05)
