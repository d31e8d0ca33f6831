"""Comparisons of named tensors, whose messages name the tensor and the size of the difference."""

from collections.abc import Mapping

from torch import Tensor

from contracts.outcomes import require
from core.records import TensorRecord


def require_close(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], condition: str, tolerance: float = 0
) -> None:
    """Require each tensor to match within `tolerance` times its norm. NaN matches NaN."""
    require(
        actual.keys() == expected.keys(), f"{condition}, the tensors are {sorted(actual)}, not {sorted(expected)}"
    )
    for name, value in expected.items():
        require(actual[name].shape == value.shape, f"{condition}, '{name}' has shape {tuple(actual[name].shape)}")
        result, reference = (
            tensor.detach().cpu().double().nan_to_num(1e9, 2e9, -2e9) for tensor in (actual[name], value)
        )
        difference, norm = (result - reference).norm(), reference.norm() + 1e-3 * reference.numel() ** 0.5
        require(
            difference <= tolerance * norm, f"{condition}, '{name}' differs by {difference / norm:.2g} of its norm"
        )


def require_close_records(
    actual: TensorRecord, expected: TensorRecord, condition: str, tolerance: float = 0
) -> None:
    """Apply `require_close` to the tensors of two records."""
    require_close(dict(actual.named_tensors()), dict(expected.named_tensors()), condition, tolerance)


def require_finite(tensors: Mapping[str, Tensor], description: str) -> None:
    """Require that no tensor holds NaN or infinity."""
    for name, value in tensors.items():
        count = int((~value.isfinite()).sum())
        require(not count, f"{description} '{name}' has {count} of {value.numel()} values that are not finite")


def compute_cosine_similarity(first: Tensor, second: Tensor) -> float:
    """Return the cosine of the angle between two flattened tensors, or 1 if both are zero."""
    first, second = (tensor.detach().cpu().double().flatten() for tensor in (first, second))
    if not (first.any() and second.any()):
        return float(first.any() == second.any())
    return float(first @ second / (first.norm() * second.norm()))
