"""The behavior that every record has: checked shapes, checkable values and device transfer."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, get_args

import attrs
import torch
from jaxtyping import jaxtyped
from torch import Tensor
from typeguard import TypeCheckError, check_type

from core.errors import ContractError

TOLERANCE = 1e-4
MAX_CACHED_SIGNATURES = 4096

_valid_signatures: set[Hashable] = set()


@attrs.frozen(eq=False)
class TensorRecord:
    """A frozen set of tensors whose first axis is the batch.

    Shapes are checked on construction. Values are checked by `validate`, which waits for the device.
    """

    # An axis name means one size throughout nested records, except in the fields named here.
    separate_axes: ClassVar[tuple[str, ...]] = ()

    def __attrs_post_init__(self) -> None:
        # A training step builds the same few shapes again and again, and checking them is slow.
        if (signature := _get_type_signature(self)) not in _valid_signatures:
            with jaxtyped("context"):
                self._check_axes()
            if len(_valid_signatures) < MAX_CACHED_SIGNATURES:
                _valid_signatures.add(signature)
        sizes = {name: len(tensor) for name, tensor in self.named_tensors()}
        if len(set(sizes.values())) > 1:
            raise ContractError(f"{type(self).__name__} needs one batch size, but got {sizes}.")
        self._check_sizes()

    @classmethod
    def derive_fields(cls, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return tensors that follow from the other `fields`. A file omits a large field that equals its own."""
        return {}

    def named_tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor, nested ones too, under its dotted name."""
        for name, value in self._iterate_fields():
            if isinstance(value, TensorRecord):
                yield from value.named_tensors(f"{prefix}{name}.")
            elif isinstance(value, Tensor):
                yield prefix + name, value

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with the function applied to every tensor."""
        changes = {
            name: value.map(function) if isinstance(value, TensorRecord) else function(value)
            for name, value in self._iterate_fields()
            if isinstance(value, TensorRecord | Tensor)
        }
        return attrs.evolve(self, **changes)

    def to(self, device: torch.device | str) -> Self:
        """Return a copy on another device."""
        return self.map(lambda tensor: tensor.to(device))

    def validate(self) -> Self:
        """Raise `ContractError` unless every value is in its range."""
        for _, value in self._iterate_fields():
            if isinstance(value, TensorRecord):
                value.validate()
        with torch.no_grad():
            self._check_values()
        return self

    def _check_sizes(self) -> None:
        """Check what the axis names cannot express."""

    def _check_values(self) -> None:
        """Check this record's own ranges."""

    def _require_range(self, name: str, low: float = -torch.inf, high: float = torch.inf) -> None:
        values = getattr(self, name)
        if values is None or not values.numel():
            return
        # NaN propagates through both extremes.
        for extreme in map(float, values.aminmax()):
            if not (math.isfinite(extreme) and low - TOLERANCE <= extreme <= high + TOLERANCE):
                raise ContractError(
                    f"{type(self).__name__}.{name} must be finite and in [{low:g}, {high:g}], got {extreme:g}."
                )

    def _iterate_fields(self) -> Iterator[tuple[str, Any]]:
        return ((field.name, getattr(self, field.name)) for field in attrs.fields(type(self)))

    def _check_axes(self) -> None:
        for field in attrs.fields(type(self)):
            value = getattr(self, field.name)
            try:
                check_type(value, field.type)
            except TypeCheckError:
                raise ContractError(self._describe_mismatch(field)) from None
            if isinstance(value, TensorRecord) and field.name not in self.separate_axes:
                value._check_axes()

    def _describe_mismatch(self, field: Any) -> str:
        options = get_args(field.type) or (field.type,)
        expected = " or ".join(getattr(option, "__name__", str(option)) for option in options)
        value = getattr(self, field.name)
        actual = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:60]
        others = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in self.named_tensors())
        return (
            f"{type(self).__name__}.{field.name} must be {expected}, but got {actual}. "
            f"Axes of one name must agree between fields ({others})."
        )


def _get_type_signature(value: Any) -> Any:
    """Return a hashable summary of the properties of `value` that a type check reads."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, TensorRecord):
        return type(value), *(_get_type_signature(inner) for _, inner in value._iterate_fields())
    if isinstance(value, tuple | Mapping):
        return type(value), *map(_get_type_signature, value.items() if isinstance(value, Mapping) else value)
    return type(value)


def concatenate_records[R: TensorRecord](records: Sequence[R]) -> R:
    """Join records of the same shapes along the batch axis."""
    tensors = [dict(record.named_tensors()) for record in records]
    shapes = [{name: tuple(tensor.shape[1:]) for name, tensor in named.items()} for named in tensors]
    if other := next((shape for shape in shapes if shape != shapes[0]), None):
        name = min(name for name in shapes[0] | other if shapes[0].get(name) != other.get(name))
        raise ContractError(
            f"Records in one batch must agree, but {name} is {shapes[0].get(name)} and {other.get(name)}."
        )
    names = iter(tensors[0])

    def concatenate_next(_: Tensor) -> Tensor:
        name = next(names)
        return torch.cat([named[name] for named in tensors])

    return records[0].map(concatenate_next)
