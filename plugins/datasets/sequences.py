"""The base of data sets whose windows are frames of posed sequences."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import attrs
import torch

from core.captures import (
    Capture,
    Decoder,
    Frame,
    decode_frame,
    frame_cameras,
    load_labelled_views,
    load_masked_views,
)
from core.config import DataConfig
from core.errors import UserError
from core.extension import TRAIN, CaptureReader, Dataset, ReaderLookup
from core.records import Cameras, Window


class WindowSelection(NamedTuple):
    """The frames of one window."""

    scene: str
    capture: Capture
    context: Sequence[Frame]
    target: Sequence[Frame]
    # All frames that the window's split may use, in order.
    sequence: Sequence[Frame]


def iterate_sliding_windows[Item](
    frames: Sequence[Item], data: DataConfig, spacing: int = 1, stride: int = 1
) -> Iterator[tuple[list[Item], list[Item]]]:
    """Yield the context and targets of a window every `stride` frames, with the targets evenly spaced inside it.

    `data` gives the view counts, and `spacing` the number of frames between consecutive views.
    """
    length = data.context_views + data.target_views
    target_indices = {(2 * index + 1) * length // (2 * data.target_views) for index in range(data.target_views)}
    for start in range(0, len(frames) - (length - 1) * spacing, stride):
        window = frames[start : start + length * spacing : spacing]
        context = [frame for index, frame in enumerate(window) if index not in target_indices]
        yield context, [window[index] for index in sorted(target_indices)]


class SequenceDataset(Dataset):
    """A data set at `data.path`, whose windows are frames of captures."""

    def __init__(self, data: DataConfig, config: Any = None, registry: ReaderLookup | None = None) -> None:
        super().__init__(data, config, registry)
        if data.path is None:
            raise UserError(f"The '{self.name}' data set needs --data PATH.")
        self.root = Path(data.path)
        self._decoder: Decoder = decode_frame
        # Whether windows carry a `context_mask`. It applies to all of them, so that they join into batches.
        self._has_masked_pixels = False

    @abstractmethod
    def choose(self, split: str, index: int) -> WindowSelection:
        """Return the frames of window `index` of `split`."""

    @abstractmethod
    def reader_of(self, capture: Capture) -> CaptureReader:
        """Return the reader of the format of `capture`."""

    def window(self, split: str, index: int) -> Window:
        """Decode window `index` of `split`."""
        return self._load_window(split, self.choose(split, index))

    def scene_name(self, split: str, index: int) -> str:
        """Return the name of the scene of window `index` of `split`."""
        return self.choose(split, index).scene

    def sequence(self, split: str, index: int) -> tuple[Cameras, list[int]]:
        """Return the cameras that the window's split may use from its capture, and the indices of its targets."""
        *_, target, frames = self.choose(split, index)
        return frame_cameras(frames, self.data.image_size), [frames.index(frame) for frame in target]

    def window_with_context(self, split: str, index: int, context: Sequence[int]) -> Window:
        """Decode the window's targets, with the frames at the indices `context` of its `sequence` as context."""
        selection = self.choose(split, index)
        return self._load_window(split, selection._replace(context=[selection.sequence[i] for i in context]))

    def window_with_altered_targets(self, split: str, index: int) -> Window | None:
        """Have the capture's reader write a temporary copy of the window with altered targets, and decode that."""
        selection = self.choose(split, index)
        # A protocol may list a context frame as a target, and such a frame cannot be altered as a target alone.
        altered = [frame for frame in selection.target if frame not in selection.context]
        frames = tuple(frame for frame in selection.capture.frames if frame in (*selection.context, *altered))
        reader = self.reader_of(selection.capture)
        with TemporaryDirectory() as directory:
            path = reader.write_altered(attrs.evolve(selection.capture, frames=frames), altered, Path(directory))
            if path is None:
                return None
            copies = self._prepare_copies(selection, dict(zip(frames, reader.read(path).frames, strict=True)))
            context, target = ([copies[frame] for frame in role] for role in (selection.context, selection.target))
            return self._load_window(split, selection._replace(context=context, target=target))

    def _prepare_copies(self, selection: WindowSelection, copies: dict[Frame, Frame]) -> dict[Frame, Frame]:
        """Give the reread copy of each frame whatever processing the data set applied to the original."""
        return copies

    def _get_image_sizes(self, split: str, selection: WindowSelection) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the (height, width) of the context views and of the targets."""
        data = self.settings(split)
        return data.image_size, data.target_size(split)

    def _load_window(self, split: str, selection: WindowSelection) -> Window:
        data, (context_size, target_size) = self.settings(split), self._get_image_sizes(split, selection)
        load_context = load_labelled_views if data.context_depth and split == TRAIN else load_masked_views
        context = load_context(selection.context, context_size, self._decoder)
        return Window(
            context.views,
            load_labelled_views(selection.target, target_size, self._decoder),
            torch.tensor([data.metric or selection.capture.metric]),
            context_mask=context.mask if self._has_masked_pixels else None,
            context_depth=None if context.depth is None else context.depth.where(context.valid_mask, 0),
        )
