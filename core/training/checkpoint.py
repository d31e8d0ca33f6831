"""Checkpoints: the weights and optimizer state. Randomness is keyed by step, so no generator state is stored."""

import logging
from collections import defaultdict
from pathlib import Path

from torch import Tensor

from core.errors import UserError
from core.io import find_tensor_file_error, open_tensors, save_tensors
from core.runs.directory import Run
from core.runs.weights import load_weights
from core.training.trainer import Trainer

logger = logging.getLogger(__name__)

CONTENT = "checkpoint"


def save_checkpoint(run: Run, trainer: Trainer, step: int) -> None:
    """Write the checkpoint of `step` atomically, and keep the previous one if it is intact."""
    tensors = {f"weights.{name}": value for name, value in trainer.learner.state_dict().items()}
    for algorithm, optimizer in trainer.optimizers.items():
        for index, parameter_state in optimizer.state_dict()["state"].items():
            tensors |= {f"{algorithm}.{index}.{name}": value for name, value in parameter_state.items()}
    if find_tensor_file_error(run.checkpoint, CONTENT) is None:
        run.checkpoint.replace(run.previous_checkpoint)
    save_tensors(run.checkpoint, CONTENT, tensors, step=step)


def find_latest_checkpoint(run: Run) -> Path | None:
    """Return the latest intact checkpoint of `run`, or None if it has saved none."""
    errors: list[UserError] = []
    for path in filter(Path.exists, (run.checkpoint, run.previous_checkpoint)):
        if error := find_tensor_file_error(path, CONTENT):
            errors.append(error)
            continue
        if errors:
            logger.warning("%s Continuing from %s.", errors[0], path)
        return path
    if errors:
        raise UserError(f"{errors[0]} Restore a copy, or delete it to start again from step 0.")
    return None


def restore_checkpoint(path: Path, trainer: Trainer) -> int:
    """Load the weights and the optimizer state in `path` into `trainer`, and return the checkpoint's step."""
    load_weights(trainer.learner, path, CONTENT, prefix="weights.")
    with open_tensors(path, CONTENT) as file:
        for algorithm, optimizer in trainer.optimizers.items():
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key in file:
                if key.startswith(f"{algorithm}."):
                    _, index, name = key.split(".")
                    # The optimizer chooses the device of its step counters.
                    state[int(index)][name] = file[key] if name == "step" else file[key].to(trainer.device)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
        return int(file.header["step"])
