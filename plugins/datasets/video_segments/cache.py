"""Precomputed latents: one context file and one target file for each row of the table."""

import json
from pathlib import Path
from pickle import UnpicklingError

import torch
from jaxtyping import Float
from torch import Tensor

from core.config import DataConfig
from core.errors import UserError
from plugins.datasets.video_segments.table import Segment

SETTINGS_FILE = "metadata_precompute.json"


class LatentCache:
    """A segment's first frames are its context. Its targets are the remaining frames, at a fixed stride."""

    def __init__(self, directory: Path, data: DataConfig) -> None:
        self.directory, path = directory, directory / SETTINGS_FILE
        try:
            settings = json.loads(path.read_bytes())
            keys = ("context_frames", "num_frames", "target_frames_per_latent", "height", "width")
            context, length, step, height, width = (int(settings[key]) for key in keys)
            self._offsets = range(context, length, step)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} does not describe a latent cache: {error!r}.") from None
        if (data.context_views, data.target_views, data.image_size) != (
            context,
            len(self._offsets),
            (height, width),
        ):
            raise UserError(
                f"To use the latents in {directory}, set data.context_views={context}, "
                f"data.target_views={len(self._offsets)} and data.image_size=[{height},{width}]."
            )

    def get_context_indices(self, segment: Segment) -> range:
        """Return the frame indices of the cached context of `segment`."""
        return range(segment.start, segment.start + self._offsets.start)

    def get_target_indices(self, segment: Segment) -> range:
        """Return the frame indices of the cached targets of `segment`."""
        return range(segment.start + self._offsets.start, segment.start + self._offsets.stop, self._offsets.step)

    def load_context_latents(self, segment: Segment) -> Float[Tensor, "1 channel frame rows columns"]:
        """Return the context's latents."""
        return self._load_latents("ctx_latents", segment, self._offsets.start)

    def load_target_latents(self, segment: Segment) -> Float[Tensor, "1 channel frame rows columns"]:
        """Return the targets' latents."""
        return self._load_latents("target_latents", segment, len(self._offsets))

    def _load_latents(self, subdirectory: str, segment: Segment, frames: int) -> Tensor:
        path = self.directory / subdirectory / f"{segment.row:08d}.pt"
        try:
            stored = dict(torch.load(path, "cpu", weights_only=True))
            latent, source = stored["latent"].float(), (stored["video_name"], int(stored["start_frame"]))
        except (UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError, AttributeError):
            raise UserError(
                f"{path} is corrupt, or does not contain plain values named latent, video_name and start_frame."
            ) from None
        if source != (segment.scene, segment.start):
            raise UserError(
                f"{path} is of {source[0]} from frame {source[1]}, but its row is of {segment.scene} from frame "
                f"{segment.start}. Latents are numbered by row, so the CSV must not be sorted or filtered."
            )
        if latent.ndim != 4 or latent.shape[1] != frames:
            raise UserError(f"{path} must be (channel, {frames}, rows, columns), but is {tuple(latent.shape)}.")
        return latent[None]
