"""The `overlap_labels/<scene>/<frame>.json` files of video-memory data sets."""

import json
from pathlib import Path

from jaxtyping import Float
from torch import Tensor

from core.errors import UserError
from core.io import write_output_directory


def write_overlap_labels(
    directory: str | Path, overlap: Float[Tensor, "frame frame"], *, threshold: float = 0.3, future: bool = False
) -> None:
    """Write, for each frame, the earlier frames whose `overlap` with it is at least `threshold`.

    `future` includes later frames. Only labels that this function wrote in `directory` are replaced.
    """
    with write_output_directory(directory, ["*.json"]) as staging_directory:
        for frame, row in enumerate(overlap.cpu() >= threshold):
            indices = (row if future else row[:frame]).nonzero().flatten().tolist()
            names = [str(index) for index in indices if index != frame]
            content = {"frame_index": str(frame), "overlapping_frames": names}
            (staging_directory / f"{frame}.json").write_text(json.dumps(content))


def read_overlap_labels(directory: str | Path, frame: int, *, future: bool = False) -> list[int]:
    """Return the earlier frames that `directory` lists as overlapping `frame`, and with `future` the later ones."""
    path = Path(directory) / f"{frame}.json"
    if not path.parent.is_dir():
        raise UserError(f"The overlap labels directory {directory} does not exist.")
    try:
        listed_indices = map(int, json.loads(path.read_bytes())["overlapping_frames"]) if path.exists() else ()
        return sorted({other for other in listed_indices if other < frame or (future and other > frame)})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} must contain overlapping_frames, a list of frame indices: {error!r}.") from None
