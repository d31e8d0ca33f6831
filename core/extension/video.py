"""The interface of a video dataset, whose windows are chunks of longer clips with context from earlier frames."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import attrs
import torch

from core.extension.dataset import Dataset
from core.records import Cameras, LabelledViews, VideoFrames, VideoWindow, Window
from core.retrieval.selection import retrieve_context_frames


@attrs.frozen
class Clip:
    """A sequence's `cameras` in time order, the indices of its `targets`, and a function to `read` frames.

    `read` takes frame indices and a (height, width) in pixels.
    """

    cameras: Cameras
    targets: range
    read: Callable[[Sequence[int], tuple[int, int]], VideoFrames]


class VideoDataset(Dataset):
    """Builds windows from clips, whose poses are in meters."""

    @abstractmethod
    def clip(self, split: str, index: int) -> Clip:
        """Return the clip of the window `index` of `split`. Its first target index must be positive."""

    def window(self, split: str, index: int) -> Window:
        """Return the window `index` of `split`, with the context frames that a rollout would retrieve."""
        clip = self.clip(split, index)
        past_cameras = clip.cameras.select(range(clip.targets.start))
        return self.read_window(
            clip,
            split,
            retrieve_context_frames(clip.cameras.select(clip.targets), past_cameras, self.data.context_views),
        )

    def sequence(self, split: str, index: int) -> tuple[Cameras, list[int]]:
        """Return the clip's cameras and the indices of its target frames."""
        clip = self.clip(split, index)
        return clip.cameras, list(clip.targets)

    def window_with_context(self, split: str, index: int, context: Sequence[int]) -> Window:
        """Return the window `index` of `split`, with the frame indices `context` as its context."""
        return self.read_window(self.clip(split, index), split, context)

    def read_window(self, clip: Clip, split: str, context: Sequence[int]) -> VideoWindow:
        """Read the targets of `clip` at the size of `split`, and the frames with the indices `context`."""
        context_frames, target_frames = (
            clip.read(context, self.data.image_size),
            clip.read(clip.targets, self.data.target_size(split)),
        )
        return VideoWindow(
            context_frames.views,
            LabelledViews(target_frames.views, target_frames.depth),
            torch.tensor([True]),
            context_depth=context_frames.depth,
            dynamic=target_frames.dynamic,
            context_dynamic=context_frames.dynamic,
        )
