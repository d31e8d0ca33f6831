"""Keeps geometry, compositing, heads and losses in float32 under autocast."""

from collections.abc import Callable
from functools import wraps

import torch


def full_precision[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `function` to run with autocast disabled. Its arguments are not cast."""

    @wraps(function)
    def run_without_autocast(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
            return function(*args, **kwargs)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return function(*args, **kwargs)

    return run_without_autocast
