"""The definition of an acceptance gate, and its argument."""

from collections.abc import Callable

import attrs
import torch

from contracts.outcomes import CannotRun
from core.config import RunConfig
from core.registry import Registry
from core.training import Trainer, load_earlier_weights


@attrs.frozen
class GateContext:
    """The config under test, and the step counts of the two short training runs."""

    config: RunConfig
    registry: Registry
    overfit_steps: int
    validation_steps: int

    def build_trainer(self, **overrides: object) -> Trainer:
        """Build a new trainer for the config, with the top-level keys in `overrides` replaced."""
        trainer = Trainer(attrs.evolve(self.config, **overrides), self.registry)  # type: ignore[arg-type]
        load_earlier_weights(trainer)
        return trainer


@attrs.frozen
class AcceptanceGate:
    """A function that returns what it measured, or raises. `name` is its ID in gate records and in `--only`."""

    name: str
    run: Callable[[GateContext], str]


def require_cuda() -> None:
    """Raise `CannotRun` if there is no CUDA device."""
    if not torch.cuda.is_available():
        raise CannotRun("there is no CUDA device")
