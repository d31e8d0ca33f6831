"""The adapter for data sets, readers, context samplers and context transforms."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import attrs
import torch

from contracts.outcomes import CannotRun
from contracts.samples import Case, sample_views
from core.config import DataConfig
from core.errors import UserError
from core.extension import Dataset
from core.geometry import compute_pixel_centers, get_valid_depth, sample_images
from core.records import LabelledViews, Views
from core.registry import Registry

DEFAULT_DATA_CONFIG = DataConfig(context_views=3, target_views=2, image_size=(27, 35))


@attrs.frozen
class DataAdapter:
    """A plugin that is not a module. Data sets and readers are checked on the example files that they write."""

    plugin: type[Any]
    registry: Registry

    @contextmanager
    def write_example(self) -> Iterator[tuple[Path | None, LabelledViews]]:
        """Have the plugin write sample views to a temporary directory, and yield its path and the views."""
        views = sample_views(Case(batch=1, height=30, width=44), count=14)
        views = _resample_to_shared_intrinsics(views) if self.plugin.has_one_lens else views
        with TemporaryDirectory() as directory:
            yield self.plugin.write_example(Path(directory), views), views

    @contextmanager
    def open_datasets(self, data: DataConfig = DEFAULT_DATA_CONFIG, count: int = 1) -> Iterator[list[Dataset]]:
        """Yield `count` separate instances on the same example."""
        with self.write_example() as (path, _):
            data = attrs.evolve(data, path=str(path) if path else None)
            try:
                datasets = [self.plugin(data, self.plugin.Config(), self.registry) for _ in range(count)]
            except UserError as error:
                if path is None:
                    raise CannotRun(f"it has no write_example, and does not open without data: {error}") from None
                raise
            yield datasets


def _resample_to_shared_intrinsics(labelled: LabelledViews) -> LabelledViews:
    """Resample every view to the intrinsics with the longest focal length, which have the narrowest frustum."""
    cameras = labelled.views.cameras
    intrinsics = cameras.intrinsics[:, cameras.intrinsics[0, :, 0, 0].argmax(), None].expand_as(cameras.intrinsics)
    pixels = compute_pixel_centers(cameras.height, cameras.width, intrinsics)
    uv = (cameras.resized(1, 1).intrinsics @ intrinsics.inverse() @ pixels)[:, :, :2].mT.float()
    rgbd = torch.cat([labelled.views.images, get_valid_depth(labelled)[0][:, :, None]], 2)
    resampled = sample_images(rgbd, uv).view_as(rgbd)
    views = Views(resampled[:, :, :3], attrs.evolve(cameras, intrinsics=intrinsics))
    return attrs.evolve(labelled, views=views, depth=resampled[:, :, 3])
