"""The partition of the test scenes into diagnostic and holdout, and the ledger of the holdout's evaluation."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from core.errors import UserError
from core.io import hold_lock, read_versioned_json, write_versioned_json
from plugins.datasets.hypersim.layout import SCENE_NAME_PATTERN
from plugins.datasets.hypersim.metadata import SceneListing, read_scene_listings
from plugins.datasets.text import read_numbered_lines

BOUNDARY_FILE, LEDGER_FILE = "evaluation_boundary.json", "holdout_ledger.json"
# The number of test scenes that the protocol treats as already evaluated.
PROTOCOL_DIAGNOSTIC_SCENE_COUNT = 20


class Boundary(NamedTuple):
    """The names of the official test scenes, by split."""

    diagnostic: list[str]
    holdout: list[str]


def read_scene_list(path: str | Path) -> list[str]:
    """Read scene names from lines or CSV cells, ignoring a header and comments after #."""
    names: list[str] = []
    for index, (line_number, line) in enumerate(read_numbered_lines(Path(path))):
        tokens = re.findall(r"""[^\s,;"'\[\]]+""", line.partition("#")[0])
        if index == 0 and not any(re.search(r"\d", token) for token in tokens):
            continue
        if invalid := [token for token in tokens if not SCENE_NAME_PATTERN.fullmatch(token)]:
            raise UserError(
                f"{path}, line {line_number}: expected a scene name such as ai_001_010, got '{invalid[0][:40]}'."
            )
        names += tokens
    return names


def declare_boundary(
    root: str | Path, diagnostic: Iterable[str], *, expected: int = PROTOCOL_DIAGNOSTIC_SCENE_COUNT
) -> Boundary:
    """Permanently record which test scenes are diagnostic. All other test scenes form the holdout.

    Args:
        root: The directory that holds the official tables and the scenes.
        diagnostic: The names of the test scenes that have already been evaluated.
        expected: The required number of distinct names in `diagnostic`.
    """
    root, diagnostic_scenes = Path(root), set(diagnostic)
    test_scenes = {scene for scene, listing in read_scene_listings(root).items() if listing.partition == "test"}
    if unknown := sorted(diagnostic_scenes - test_scenes):
        raise UserError(f"{unknown[0]} is not one of the {len(test_scenes)} official test scenes.")
    if (count := len(diagnostic_scenes)) != expected:
        raise UserError(
            f"Expected {expected} distinct diagnostic scenes, got {count}. "
            f"A boundary cannot be changed later, so confirm the number with --expect {count}."
        )
    boundary = Boundary(sorted(diagnostic_scenes), sorted(test_scenes - diagnostic_scenes))
    with _lock_holdout(root):
        if (existing := read_boundary(root)) is None:
            write_versioned_json(root / BOUNDARY_FILE, boundary._asdict())
        elif existing != boundary:
            raise UserError(f"{root / BOUNDARY_FILE} already declares another boundary, which cannot be changed.")
    return boundary


def read_boundary(root: Path) -> Boundary | None:
    """Return the boundary, or None if none has been declared."""
    if not (root / BOUNDARY_FILE).exists():
        return None
    return Boundary(**_read_required_keys(root / BOUNDARY_FILE, Boundary._fields))


def require_boundary(root: Path) -> Boundary:
    """Return the boundary, or raise a `UserError` that gives the command to declare one."""
    if boundary := read_boundary(root):
        return boundary
    raise UserError(
        "Every test scene is sealed until the evaluation boundary is declared. Run "
        f"`core data boundary {root}` with `--diagnostic LIST.txt` or with `--none-evaluated`."
    )


def is_sealed(root: Path, scene: str, listing: SceneListing) -> bool:
    """Return whether `scene` is in the holdout. For a test scene, the boundary must have been declared."""
    return listing.partition == "test" and scene not in require_boundary(root).diagnostic


def read_ledger(root: Path) -> dict[str, Any] | None:
    """Return the record of the holdout's evaluation, or None if none has started."""
    if not (root / LEDGER_FILE).exists():
        return None
    return _read_required_keys(root / LEDGER_FILE, ("run", "hashes", "attempts", "finished", "results"))


@contextmanager
def record_holdout_evaluation(root: Path, frozen: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Record a frozen run's attempt in the ledger, yield its results to fill in, and finish it on success."""
    with _lock_holdout(root):
        ledger = read_ledger(root) or {**frozen, "attempts": [], "finished": None, "results": {}}
        if ledger["finished"]:
            raise UserError(
                f"The holdout was evaluated on {ledger['finished']} for {ledger['run']}, and is evaluated "
                f"only once. The metrics are in {root / LEDGER_FILE}."
            )
        if ledger["hashes"] != frozen["hashes"]:
            raise UserError(
                f"{root / LEDGER_FILE} records an unfinished evaluation of the holdout for {ledger['run']}. "
                "Only that run's frozen weights can finish it."
            )
        ledger["attempts"].append(_get_timestamp())
        write_versioned_json(root / LEDGER_FILE, ledger)
        yield ledger["results"]
        write_versioned_json(root / LEDGER_FILE, ledger | {"finished": _get_timestamp()})


def _read_required_keys(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    document = read_versioned_json(path)
    try:
        return {key: document[key] for key in keys}
    except KeyError as error:
        raise UserError(f"{path} is corrupt: the key {error} is missing.") from None


def _lock_holdout(root: Path) -> AbstractContextManager[None]:
    return hold_lock(root / ".holdout.lock", f"Another process is using the holdout in {root}.")


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
