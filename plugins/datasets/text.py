"""Reads text files that users write or edit."""

from pathlib import Path

from core.errors import UserError


def read_text(path: Path) -> str:
    """Read `path` as UTF-8, with or without a byte-order mark, and with any line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again with that encoding.") from None


def read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Return the nonblank lines of `path`, stripped, each with its line number from 1."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return [(number, line) for number, line in lines if line]
