"""The interface of a data set."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Protocol

from core.captures.capture import Capture
from core.config.schema import DataConfig
from core.errors import UserError, format_counts, format_suggestion
from core.extension.declarations import DeclaresNameSets
from core.extension.reader import CaptureReader
from core.plugin import Plugin
from core.records import Cameras, LabelledViews, Window

TRAIN, VALIDATION, TEST = "train", "validation", "test"
# The split of data that a run did not train on.
ALL = "all"

# Frame IDs by split and scene name. The ID of a frame does not change when its file or its scene is renamed.
type SplitFrames = Mapping[str, Mapping[str, Sequence[str]]]


class ReaderLookup(Protocol):
    """The part of `core.Registry` that a data set uses."""

    def find_reader(self, path: Path) -> type[CaptureReader] | None:
        """Return the reader that recognizes `path`, or None."""


class Dataset(DeclaresNameSets, Plugin, ABC):
    """Indexed windows in named splits. The same split and index always give the same window."""

    kind = "dataset"
    name_set_attributes = ("sealed_splits", "reporting_splits")
    # True if the format stores one lens for each scene, so that `write_example` needs views with equal intrinsics.
    has_one_lens: ClassVar[bool] = False
    # The split that is evaluated for a run that did not train on this data, if the data set has it.
    unseen_split: ClassVar[str] = ALL
    # Splits that serve windows only inside `unseal`.
    sealed_splits: ClassVar[frozenset[str]] = frozenset()
    # Splits that must not be used for model selection, which `core compare` ignores.
    reporting_splits: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, data: DataConfig, config: Any = None, registry: ReaderLookup | None = None) -> None:
        self.data = data
        self.config = config or self.Config()

    @classmethod
    def recognises(cls, path: Path, registry: ReaderLookup) -> bool:
        """Return True if `path`, the value of `--data`, is a data set of this kind."""
        return False

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews, /) -> Path | None:
        """Write `views` in this format into the empty `directory`, and return the path for `core check` to read."""
        return None

    @classmethod
    def run_name(cls, plugin: str) -> str:
        """Return the prefix of the default directory name of a run that trains `plugin` on this data."""
        return plugin

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Return the number of windows in each split."""

    @abstractmethod
    def window(self, split: str, index: int) -> Window:
        """Return window `index` of `split`, with batch size 1."""

    def with_native_aspect(self) -> "Dataset":
        """Return the data set that evaluations use, whose windows have the aspect ratio of their source images."""
        return self

    def sequence(self, split: str, index: int) -> tuple[Cameras, list[int]] | None:
        """Return the cameras that a window may use, in time order, and the indices of its targets among them."""
        return None

    def window_with_context(self, split: str, index: int, context: Sequence[int]) -> Window:
        """Return a window whose context views are the frames at the indices `context` of its `sequence`."""
        raise NotImplementedError(f"The '{self.name}' data set has a `sequence` but no `window_with_context`.")

    def window_with_altered_targets(self, split: str, index: int) -> Window | None:
        """Return the window as read from a copy of its files in which the target images, labels and poses differ.

        The audit uses it to verify that no target reaches the state. It must not modify the user's files.
        """
        return None

    def scene_name(self, split: str, index: int) -> str:
        """Return the name of the scene of a window."""
        return f"{split}-{index}"

    def settings(self, split: str) -> DataConfig:
        """Return the view counts and image sizes of `split`, which differ from `data` if a protocol fixes them."""
        return self.data

    def skipped(self, split: str) -> Mapping[str, int]:
        """Return the number of items that were excluded from `split`, by cause."""
        return {}

    def notes(self) -> Mapping[str, str]:
        """Return additional rows for `core data check`, by heading."""
        return {}

    def sample_captures(self, limit: int) -> Mapping[str, Capture]:
        """Return at most `limit` scenes by name, for `core data check`. None may belong to a sealed split."""
        return {}

    def target_numbers(self, split: str, index: int) -> Sequence[int] | None:
        """Return the frame numbers of a window's targets, which name the image files that `core score` reads."""
        return None

    def describe_splits(self) -> SplitFrames:
        """Return the frames that the windows of `TRAIN` use, and the target frames of `VALIDATION`.

        A run records the result. A data set whose splits do not depend on which files exist returns no splits.
        """
        return {}

    def restore_validation_split(self, recorded: SplitFrames) -> None:
        """Rebuild `VALIDATION` so that its targets are those frames of `recorded[VALIDATION]` that still exist.

        `recorded` is an earlier result of `describe_splits`. Files may have been added, removed or renamed since.
        """

    def prepare(self) -> None:
        """Do slow work that makes training windows faster to read, such as filling a cache, but changes none."""

    def unseal(self, split: str, frozen: Mapping[str, Any]) -> AbstractContextManager[dict[str, Any]]:
        """Open the sealed `split` for the single evaluation of a frozen run, or raise `UserError`.

        `frozen` holds the path and hashes of the run. The block stores its results in the yielded dictionary.
        """
        raise NotImplementedError(f"The '{self.name}' data set has `sealed_splits` but no `unseal`.")

    def size(self, split: str) -> int:
        """Return the number of windows in `split`, or raise `UserError` if it has none."""
        nonempty_sizes = {name: size for name, size in self.sizes().items() if size}
        if split not in nonempty_sizes:
            causes = self.skipped(split) if split in self.sizes() else {}
            reason = f"Left out: {format_counts(causes)}." if causes else format_suggestion(split, nonempty_sizes)
            raise UserError(f"The '{self.name}' data has no windows in split '{split}'. {reason}")
        return nonempty_sizes[split]

    def spread(self, split: str, limit: int | None = None) -> list[int]:
        """Return at most `limit` evenly spaced window indices of `split`."""
        return select_evenly_spaced(range(self.size(split)), limit)


def select_evenly_spaced[Item](items: Sequence[Item], limit: int | None) -> list[Item]:
    """Return at most `limit` evenly spaced `items`, or all of them if `limit` is None."""
    count = min(len(items), limit or len(items))
    return [items[index * len(items) // count] for index in range(count)]
