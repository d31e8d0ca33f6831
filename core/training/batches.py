"""Training windows, as a pure function of the seed and the step, so that a resumed run repeats them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Self

import attrs
import numpy as np
import torch

from core.config.schema import RunConfig
from core.errors import UserError
from core.extension.context import ContextSampler, ContextTransform
from core.extension.dataset import TRAIN, VALIDATION, Dataset
from core.randomness import generator
from core.records import Views, Window, concatenate_records
from core.registry.lookup import Registry
from core.runs.factories import build_dataset, build_section

MAX_REDRAWS = 1000


def get_window_indices(seed: int, size: int, step: int, batch_size: int) -> list[int]:
    """Return the `batch_size` window indices of `step`. Each epoch is a new permutation of all `size` windows."""
    positions = range(step * batch_size, (step + 1) * batch_size)
    return [int(_compute_epoch_order(seed, position // size, size)[position % size]) for position in positions]


@lru_cache(maxsize=2)
def _compute_epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return generator(seed, epoch, "order").permutation(size)


@attrs.frozen
class Batches:
    """Maps a step to its batch, through a dataset, a context sampler and context transforms."""

    config: RunConfig
    dataset: Dataset
    sampler: ContextSampler | None
    transforms: Sequence[ContextTransform]
    # True for a model that applies the context mask itself, and needs the original values of masked pixels.
    keeps_dropped_pixels: bool = False

    def __attrs_post_init__(self) -> None:
        if self.sampler and self.dataset.sequence(TRAIN, 0) is None:
            raise UserError(
                f"The sampler '{self.sampler.name}' needs sequences, and the '{self.dataset.name}' data has none."
            )

    @classmethod
    def from_config(cls, config: RunConfig, registry: Registry) -> Self:
        """Build the dataset, sampler and transforms of `config`."""
        dataset = build_dataset(config.data, registry)
        for split in (TRAIN, VALIDATION):
            dataset.size(split)
        sampler = next(iter(build_section(config, "sampler", registry)), None)
        keeps_dropped_pixels = bool(config.model and registry.get(config.model, "model").applies_context_mask)
        return cls(config, dataset, sampler, build_section(config, "transforms", registry), keeps_dropped_pixels)

    def __getitem__(self, step: int) -> Window:
        seed = self.config.seed
        indices = get_window_indices(seed, self.dataset.size(TRAIN), step, self.config.batch_size)
        rng = generator(seed, step, "sampler")
        window = concatenate_records(
            [self._sample_window(index, step / self.config.steps, rng) for index in indices]
        )
        for transform in self.transforms:
            images, mask = window.context.images, window.context_mask
            mask = torch.ones_like(images[:, :, 0], dtype=torch.bool) if mask is None else mask
            images, mask = transform(images, mask, generator(seed, step, f"transform/{transform.name}"))
            if self.keeps_dropped_pixels:
                images = images.where(mask[:, :, None], window.context.images)
            window = attrs.evolve(window, context=Views(images, window.context.cameras), context_mask=mask)
        # Dropping views on the host saves the model a read of the mask from its device.
        return window if self.config.model else window.without_dropped_context()

    def _sample_window(self, index: int, progress: float, rng: np.random.Generator) -> Window:
        if self.sampler is None:
            return self.dataset.window(TRAIN, index)
        for _ in range(MAX_REDRAWS):
            sequence = self.dataset.sequence(TRAIN, index)
            assert sequence is not None
            if context := self.sampler.choose(*sequence, self.dataset.data.context_views, progress, rng):
                return self.dataset.window_with_context(TRAIN, index, context)
            index = int(rng.integers(self.dataset.size(TRAIN)))
        raise UserError(
            f"The sampler '{self.sampler.name}' rejected {MAX_REDRAWS} consecutive windows. "
            "Check that they have earlier frames."
        )
