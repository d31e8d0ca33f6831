"""Cuts one capture into sliding windows, and into windows that predict held-out frames."""

from collections.abc import Collection, Sequence

import attrs
import numpy as np

from core.captures import Capture, Frame, compute_embedding_distances, embed_poses, sort_frames_by_name, stack_poses
from core.config import DataConfig
from core.extension import TRAIN
from plugins.datasets.sequences import WindowSelection, iterate_sliding_windows


@attrs.frozen(eq=False)
class CaptureWindows:
    """Builds the windows of `capture`, with the view counts of `data` and `spacing` frames between views."""

    scene: str
    capture: Capture
    data: DataConfig
    spacing: int

    @property
    def declares_splits(self) -> bool:
        """Whether the capture's file assigns its frames to splits."""
        return self.capture.frames[0].splits is not None

    def list_frames(self, split: str = TRAIN) -> list[Frame]:
        """Return the frames of `split` in name order. Without declared splits, all are training frames."""
        frames = self.capture.frames
        return sort_frames_by_name(f for f in frames if split in ({TRAIN} if f.splits is None else f.splits))

    def select_held_out_frames(self, interval: int) -> list[Frame]:
        """Return one training frame in every `interval`, starting half an interval in."""
        frames = self.list_frames()
        return frames[min(interval, len(frames)) // 2 :: interval]

    def build_sliding_windows(self, held_out: Collection[Frame] = ()) -> list[WindowSelection]:
        """Return every run of consecutive training frames, skipping those in `held_out`."""
        frames = self._list_frames_except(held_out)
        windows = iterate_sliding_windows(frames, self.data, self.spacing)
        return [WindowSelection(self.scene, self.capture, context, target, frames) for context, target in windows]

    def build_held_out_windows(self, targets: Sequence[Frame]) -> list[WindowSelection]:
        """Return one window for each of `targets`, whose context is nearby training frames that are not targets."""
        frames = self._list_frames_except(targets)
        sequence = sort_frames_by_name([*frames, *targets])
        select_contexts = self._select_contexts_by_pose if self.declares_splits else self._select_contexts_by_name
        return [
            WindowSelection(self.scene, self.capture, context, [target], sequence)
            for target, context in select_contexts(frames, targets).items()
        ]

    def _list_frames_except(self, excluded: Collection[Frame]) -> list[Frame]:
        excluded = set(excluded)
        return [frame for frame in self.list_frames() if frame not in excluded]

    def _select_contexts_by_name(self, frames: list[Frame], targets: Sequence[Frame]) -> dict[Frame, list[Frame]]:
        span, target_set = (self.data.context_views - 1) * self.spacing + 1, set(targets)
        contexts: dict[Frame, list[Frame]] = {}
        for index, frame in enumerate(self.list_frames() if len(frames) >= span else ()):
            if frame in target_set:
                start = min(max(index - len(contexts) - span // 2, 0), len(frames) - span)
                contexts[frame] = frames[start : start + span : self.spacing]
        return contexts

    def _select_contexts_by_pose(self, frames: list[Frame], targets: Sequence[Frame]) -> dict[Frame, list[Frame]]:
        """Declared splits often have their own directories, so their names do not interleave."""
        if not targets or len(frames) < self.data.context_views:
            return {}
        embeddings = embed_poses(stack_poses([*frames, *targets]))
        contexts = {}
        for target, embedding in zip(targets, embeddings[len(frames) :], strict=True):
            order = np.argsort(compute_embedding_distances(embeddings[: len(frames)], embedding), kind="stable")
            contexts[target] = [frames[index] for index in sorted(order[: self.data.context_views])]
        return contexts
