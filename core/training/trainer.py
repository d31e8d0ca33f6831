"""Computes gradients and optimizer updates for one model and objective."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import attrs
import loky
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from core.config.schema import RunConfig
from core.devices import copy_to_device_async, resolve_device
from core.errors import UserError
from core.extension.model import Model
from core.randomness import fork_seeded_rng
from core.records import Window
from core.registry.lookup import Registry
from core.runs.factories import build_model, build_section
from core.runs.location import resolve_run_reference
from core.training.batches import Batches
from core.training.distributed import DistributedContext
from core.training.graphs import GraphedStep
from core.training.objective import Objective
from core.training.optimizers import build_optimizers
from core.training.prefetch import Prefetcher

MAX_DEFAULT_WORKERS = 16


class _TrainingStep(nn.Module):
    """The model and the losses as one module, so that DDP also synchronizes the losses' parameters."""

    def __init__(self, model: Model, objective: Objective, use_bf16: bool) -> None:
        super().__init__()
        self.model, self.objective, self.use_bf16 = model, objective, use_bf16

    def forward(self, window: Window) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.autocast(window.metric.device.type, torch.bfloat16, enabled=self.use_bf16):
            record = self.model(window, self.objective.needs)
        loss, metrics = self.objective(record)
        with torch.no_grad():
            return loss, {name: value.detach() for name, value in metrics.items()} | self.model.statistics(record)


class Trainer:
    """The model, losses, optimizers and data of `config`. Construction validates them, and writes no file."""

    def __init__(
        self, config: RunConfig, registry: Registry, distributed: DistributedContext | None = None
    ) -> None:
        self.distributed, self.device = distributed or DistributedContext(), resolve_device(config.device)
        if config.accumulation % self.distributed.size:
            raise UserError(
                f"{self.distributed.size} processes divide each update's micro-steps, so accumulation must be a "
                f"multiple of that, not {config.accumulation}. Add --set accumulation={self.distributed.size}."
            )
        if self.distributed.size > 1 and self.device.type == "cuda":
            torch.cuda.set_device(device := resolve_device(f"cuda:{self.distributed.local_rank}"))
            self.device = device
        use_bf16 = config.precision == "bf16" or (config.precision == "auto" and self.device.type == "cuda")
        self.batches: Batches | Prefetcher = Batches.from_config(config, registry)
        self.dataset, self._registry = self.batches.dataset, registry
        start_from = config.start_from and resolve_run_reference(config.start_from, registry)
        # The config as a run records it, with absolute paths and explicit data options.
        self.config = attrs.evolve(config, data=self.dataset.data, start_from=start_from)
        self.model = build_model(config, registry)
        self.objective = Objective(build_section(config, "losses", registry), self.model.supplies)
        self.learner = nn.ModuleDict({"model": self.model, "losses": self.objective}).to(self.device)
        self.optimizers = build_optimizers(self.learner, config.optimizer)
        self._step: Any = _TrainingStep(self.model, self.objective, use_bf16)
        self._graphed_step = GraphedStep(self._step)

    @contextmanager
    def synchronize_gradients(self) -> Iterator[None]:
        """All-reduce gradients inside the block. DDP is released on exit, as it keeps the process group alive."""
        local_step = self._step
        if self.distributed.size > 1:
            self._step = DistributedDataParallel(local_step, find_unused_parameters=True)
        try:
            yield
        finally:
            self._step = local_step

    @contextmanager
    def prefetch_batches(self) -> Iterator[None]:
        """Load batches in worker processes inside the block. A CPU run has none by default: it uses every core."""
        worker_count, batches = self.config.workers, self.batches
        if worker_count is None:
            idle_core_count = loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
            worker_count = min(MAX_DEFAULT_WORKERS, idle_core_count) if self.device.type == "cuda" else 0
        with ExitStack() as stack:
            if worker_count > 0:
                stack.callback(setattr, self, "batches", batches)
                prefetcher = Prefetcher(self.config, self._registry, worker_count, self.distributed.size)
                self.batches = stack.enter_context(closing(prefetcher))
            yield

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate of the update that starts at micro-step `step`."""
        optimizer, steps = self.config.optimizer, self.config.steps
        warmup_factor = (step + 1) / max(1, optimizer.warmup * steps)
        decay_factor = (steps - step) / max(1, optimizer.decay * steps)
        return optimizer.learning_rate * min(1, warmup_factor, decay_factor)

    def update(self, steps: range) -> Iterator[dict[str, Tensor]]:
        """Accumulate gradients over the micro-steps `steps` and apply them, yielding metrics to log.

        Micro-steps are assigned to processes round-robin, so the process count changes only the summation order.
        """
        self.learner.train()
        self.learner.zero_grad()
        local_steps = steps[self.distributed.rank :: self.distributed.size]
        # A process without a micro-step in a short last update must still join the all-reduce.
        for step in local_steps or steps[:1]:
            should_synchronize = self.distributed.size == 1 or not local_steps or step == local_steps[-1]
            with (
                nullcontext() if should_synchronize else self._step.no_sync(),
                fork_seeded_rng(self.config.seed, step, "step"),
            ):
                metrics = self._accumulate_gradients(self.batches[step], bool(local_steps), len(steps))
            if local_steps:
                yield metrics

        # Groups are clipped separately, so that a loss's parameters cannot shrink the model's update.
        groups = [*self.model.clipping_groups(), list(self.objective.parameters())]
        norm, *_ = [nn.utils.clip_grad_norm_(group, self.config.optimizer.clip_norm) for group in groups]
        learning_rate = self.compute_learning_rate(steps.start)
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        yield {"optimizer/gradient_norm": norm, "optimizer/learning_rate": torch.tensor(learning_rate)}

    def _accumulate_gradients(self, window: Window, is_counted: bool, step_count: int) -> dict[str, Tensor]:
        window = window.map(partial(copy_to_device_async, device=self.device))
        if self.distributed.size == 1 and self._graphed_step.can_capture(window):
            return self._graphed_step.accumulate_gradients(window, 1 / step_count)
        metrics: dict[str, Tensor]
        loss, metrics = self._step(window)
        if loss.requires_grad:
            # The all-reduce averages over processes.
            (loss * (is_counted * self.distributed.size) / step_count).backward()
        return metrics
