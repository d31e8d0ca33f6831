"""Scores the rendered images of another method with the code that evaluates a run."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from core.captures.images import open_image, to_rgb
from core.config.schema import DataConfig
from core.errors import UserError
from core.evaluation.data import apply_data_overrides, get_unseen_split
from core.evaluation.runs import METRICS_NAME, Report, build_report, save_evaluation
from core.extension.dataset import Dataset
from core.extension.model import Evaluation
from core.io.outputs import write_output_directory
from core.progress import progress_bar
from core.registry.lookup import Registry
from core.runs.factories import build_dataset
from core.scoring.windows import aggregate_metrics, score_predicted_images


def score_images(
    images: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    lpips: bool = False,
    overrides: Iterable[str] = (),
    windows: int | None = None,
    registry: Registry | None = None,
) -> Report:
    """Score `images/SCENE/[color/]NUMBER.png` on the test protocol of the data set at `data`.

    The metrics are written to the directory `out`, which must hold none. The other parameters are as in `evaluate`.
    """
    images, output_directory = Path(images), Path(out)
    with write_output_directory(output_directory, [METRICS_NAME]) as staging_directory:
        if (output_directory / METRICS_NAME).exists():
            raise UserError(f"{out} is not empty, and results are never rewritten. Choose another --out.")
        config = apply_data_overrides(DataConfig(path=str(data), lpips=lpips), overrides)
        dataset = build_dataset(config, registry or Registry())
        split = get_unseen_split(dataset)
        paths = {
            index: _find_image_paths(images, dataset, split, index) for index in dataset.spread(split, windows)
        }
        evaluation = _score_windows(dataset, split, paths)
        save_evaluation(staging_directory, evaluation, dataset, split, len(paths))
    return build_report(output_directory, images, evaluation, dataset, split, len(paths))


def _score_windows(dataset: Dataset, split: str, paths_by_index: Mapping[int, list[Path]]) -> Evaluation:
    scene_rows, image_sizes = [], set()
    with progress_bar("Scoring", len(paths_by_index)) as bar:
        for index, paths in paths_by_index.items():
            window = dataset.window(split, index)
            cameras = window.target.views.cameras
            predicted = torch.stack([_read_image(path, cameras.height, cameras.width) for path in paths])
            rows = score_predicted_images(predicted, window.context, window.target, dataset.data.lpips)
            scene_rows.append((dataset.scene_name(split, index), rows))
            image_sizes.add((cameras.height, cameras.width))
            bar.advance()
    return attrs.evolve(aggregate_metrics(scene_rows), image_sizes=sorted(image_sizes))


def _find_image_paths(images: Path, dataset: Dataset, split: str, index: int) -> list[Path]:
    """A missing image is an error, because skipping difficult targets would inflate a method's score."""
    numbers = dataset.target_numbers(split, index)
    if numbers is None:
        raise UserError(f"The '{dataset.name}' data has no protocol that names its targets, as RealEstate10K has.")
    directory = images / dataset.scene_name(split, index)
    directory = directory / "color" if (directory / "color").is_dir() else directory
    paths = {int(path.stem): path for path in sorted(directory.glob("*.png")) if path.stem.isdecimal()}
    if missing_numbers := [number for number in numbers if number not in paths]:
        raise UserError(f"{directory / f'{missing_numbers[0]:06d}.png'} is missing. Every target needs an image.")
    return [paths[number] for number in numbers]


def _read_image(path: Path, height: int, width: int) -> Float[Tensor, "3 height width"]:
    with open_image(path) as image:
        if image.size != (width, height):
            raise UserError(
                f"{path} is {image.width}x{image.height}, and the protocol's images are {width}x{height}."
            )
        return torch.from_numpy(np.asarray(to_rgb(image), np.float32) / 255).movedim(-1, 0)
