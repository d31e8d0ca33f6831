"""Replays work as CUDA graphs. A training step has thousands of small launches, so the host is its bottleneck."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from core.kernels.dispatch import can_fuse
from core.plugin import Plugin
from core.records import Window

# Further input shapes run eagerly, which bounds memory and capture time on data of many sizes.
MAX_GRAPHS = 32


class CudaGraphCache:
    """Holds one CUDA graph for each input shape. The graphs share a memory pool."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._warm_keys: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}

    def run[Result](
        self, function: Callable[[Sequence[Tensor]], Result], inputs: Sequence[Tensor], variant: Hashable = None
    ) -> Result:
        """Return `function(inputs)`, whose tensors are valid until the next call.

        The first call with some shapes runs eagerly, which compiles kernels and uploads constants, and the second
        is captured. `variant` must identify whatever else decides which operations `function` runs.
        """
        key = (variant, *((tensor.shape, tensor.dtype) for tensor in inputs))
        with torch.cuda.device(inputs[0].device):
            if key not in self._graphs:
                if key not in self._warm_keys or len(self._graphs) >= MAX_GRAPHS:
                    self._warm_keys.add(key)
                    return function(inputs)
                self._capture(key, function, [tensor.clone() for tensor in inputs])
            graph, static_inputs, static_outputs = self._graphs[key]
            torch._foreach_copy_(static_inputs, list(inputs))
            graph.replay()
        outputs: Result = static_outputs
        return outputs

    def _capture(self, key: Hashable, function: Callable[[Sequence[Tensor]], Any], inputs: list[Tensor]) -> None:
        pool = next((graph.pool() for graph, _, _ in self._graphs.values()), None)
        # The allocator reuses a pool's memory only within one stream.
        self._stream, graph = self._stream or torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            outputs = function(inputs)
        self._graphs[key] = graph, inputs, outputs


class GraphedStep:
    """The forward and backward pass of `step`, a module that maps a window to its loss and metrics."""

    def __init__(self, step: nn.Module) -> None:
        self._step, self._cache, self._parameters = step, CudaGraphCache(), list(step.parameters())
        self._plugins = [module for module in step.modules() if isinstance(module, Plugin)]

    def can_capture(self, window: Window) -> bool:
        """Return whether the step is known not to synchronize with the device for `window`.

        A context mask is read on the host, and so are some tensors in the kernels' torch references.
        """
        images = window.context.images
        is_static = window.context_mask is None and all(plugin.capturable for plugin in self._plugins)
        return images.is_cuda and is_static and can_fuse(images)

    def accumulate_gradients(self, window: Window, scale: float) -> dict[str, Tensor]:
        """Add `scale` times the gradient of the loss on `window` to each `.grad`, and return the metrics."""
        names, inputs = zip(*window.named_tensors(), strict=True)
        parameters = [parameter for parameter in self._parameters if parameter.requires_grad]

        def run_step(tensors: Sequence[Tensor]) -> tuple[list[tuple[Tensor, Tensor]], list[str], Tensor]:
            remaining = iter(tensors)
            loss, metrics = self._step(window.map(lambda _: next(remaining)))
            gradients = _compute_gradients(loss, parameters) if loss.requires_grad else []
            return gradients, list(metrics), torch.stack([value.float().reshape(()) for value in metrics.values()])

        gradients, metric_names, metric_values = self._cache.run(run_step, inputs, (names, *map(id, parameters)))
        _add_gradients(gradients, scale)
        return dict(zip(metric_names, metric_values.clone().unbind(), strict=True))


def _compute_gradients(loss: Tensor, parameters: list[nn.Parameter]) -> list[tuple[Tensor, Tensor]]:
    """Return each parameter that `loss` depends on, with its gradient in the same memory layout."""
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    return [
        (
            parameter,
            gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient),
        )
        for parameter, gradient in zip(parameters, gradients, strict=True)
        if gradient is not None
    ]


def _add_gradients(gradients: list[tuple[Tensor, Tensor]], scale: float) -> None:
    existing = [(parameter.grad, gradient) for parameter, gradient in gradients if parameter.grad is not None]
    new = [(parameter, gradient) for parameter, gradient in gradients if parameter.grad is None]
    if existing:
        torch._foreach_add_([total for total, _ in existing], [gradient for _, gradient in existing], alpha=scale)
    if new:
        # The product is a copy, which the next replay cannot overwrite.
        copies = torch._foreach_mul([gradient for _, gradient in new], scale)
        for (parameter, _), copy in zip(new, copies, strict=True):
            parameter.grad = copy
