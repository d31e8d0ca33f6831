"""The `core` command. Its modules import torch only inside a command, so that help is quick."""

from core.cli.root import main
from core.cli.tables import print_table

__all__ = ["main", "print_table"]
