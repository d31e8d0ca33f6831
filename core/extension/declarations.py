"""Class attributes that declare a set of names, such as the `needs` of a loss."""

from collections.abc import Collection
from typing import Any, ClassVar

from core.errors import PluginError


def is_name_collection(value: Any) -> bool:
    """Return True if `value` is a collection of strings. A single string is not."""
    return isinstance(value, Collection) and not isinstance(value, str) and all(isinstance(n, str) for n in value)


def describe_invalid_name_set(attribute: str, value: Any) -> str:
    """Return the error message for a `value` of `attribute` that is not a collection of strings."""
    example = value if isinstance(value, str) else "name"
    return f"`{attribute}` must be a collection of names, such as {{{example!r}}}, got {value!r}"


class DeclaresNameSets:
    """Converts each attribute in `name_set_attributes` from any collection of strings to a frozenset."""

    name_set_attributes: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The registry reports the values that are not converted, together with the plugin's distribution.
        for attribute in cls.name_set_attributes:
            if is_name_collection(value := getattr(cls, attribute)):
                setattr(cls, attribute, frozenset(value))

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in self.name_set_attributes:
            if not is_name_collection(value):
                raise PluginError(f"In {type(self).__name__}, {describe_invalid_name_set(attribute, value)}.")
            value = frozenset(value)
        super().__setattr__(attribute, value)
