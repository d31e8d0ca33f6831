"""The process group of a run that `torchrun` starts. Without it there is a single process."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

import attrs
import torch
from torch import distributed

from core.errors import UserError

# The other processes wait while the main one validates or fills a cache. A crash ends the job regardless.
PROCESS_GROUP_TIMEOUT = timedelta(hours=24)


@attrs.frozen
class DistributedContext:
    """This process's `rank` among `size` processes, and its `local_rank` on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that evaluates and writes files."""
        return self.rank == 0

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true in any process."""
        if self.size == 1:
            return flag
        flag_count = torch.tensor(int(flag))
        distributed.all_reduce(flag_count)
        return bool(flag_count)

    def gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every process, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in the main process. All processes get its result, `UserError` or `OSError`."""
        if self.size == 1:
            return function()
        result: Any = None
        try:
            result = function() if self.is_main_process else None
        except (UserError, OSError) as error:
            result = error
        if isinstance(result := self.gather(result)[0], Exception):
            raise result
        return result


def select_backend() -> str:
    """Return NCCL for CUDA tensors where torch has it, which it does not on Windows, and otherwise gloo."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"


@contextmanager
def initialize_process_group() -> Iterator[DistributedContext]:
    """Join the processes that the environment specifies, if any. An existing process group is reused."""
    owns_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if owns_group:
        # Optimizers import this module, whose default arguments would keep an existing group alive until exit.
        import_module("torch.distributed.nn")
        distributed.init_process_group(select_backend(), timeout=PROCESS_GROUP_TIMEOUT)
    try:
        if distributed.is_initialized():
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            yield DistributedContext(distributed.get_rank(), distributed.get_world_size(), local_rank)
        else:
            yield DistributedContext()
    finally:
        if owns_group:
            # A gloo thread that outlives the interpreter aborts it, and ends only with the group's last reference.
            gc.collect()
            distributed.destroy_process_group()
