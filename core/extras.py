"""Optional dependencies, which are imported only when they are used."""

from importlib import import_module
from types import ModuleType

from core.errors import UserError


class MissingExtra(UserError):
    """A feature needs `module`, which only the optional dependency group `extra` installs."""

    def __init__(self, module: str, extra: str) -> None:
        super().__init__(f"This needs {module}. Run `pip install '.[{extra}]'` in the project's directory.")
        self.extra = extra


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `MissingExtra` to name the `extra` that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise MissingExtra(module, extra) from None
