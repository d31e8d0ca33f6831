"""Read Hypersim's tables and zip archives over HTTP, with retries."""

import hashlib
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from zipfile import BadZipFile

import attrs
import requests
import urllib3
from remotezip import RemoteZip, RemoteZipError

from core.errors import UserError
from core.io import atomic_write_path, write_atomically
from plugins.datasets.hypersim.layout import CAMERA_TABLE, SPLIT_TABLE

SCENES_URL = "https://docs-assets.developer.apple.com/ml-research/datasets/hypersim/v1/scenes"
TABLES_URL = "https://raw.githubusercontent.com/apple/ml-hypersim/c85b2879c8da8ded2f4c24d2630c1ab4451999b2"
# Each table's directory in that repository, and its SHA-256 at that commit.
OFFICIAL_TABLES = {
    CAMERA_TABLE: ("contrib/mikeroberts3000", "0b40e0884ba2458e7bdcdbb27de46a4ec6eacbfbbb4ef0d70188d78098cebdc9"),
    SPLIT_TABLE: (
        "evermotion_dataset/analysis",
        "47b7cce12f4659ffa31cf05e8fbf2aee3d69e1929d07b5ea25506603b69d5ce6",
    ),
}
MAX_BACKOFF_SECONDS = 60


class IntegrityError(Exception):
    """A complete response does not match the expected digest or size."""


# Errors of a connection or a response. Local errors, such as a full disk, are not retried.
RETRYABLE_ERRORS = (
    RemoteZipError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    BadZipFile,
    EOFError,
    zlib.error,
    IntegrityError,
)


@attrs.frozen(kw_only=True)
class Source:
    """The hosts to download from, and the concurrency, retry and timeout settings."""

    scenes_url: str = SCENES_URL
    tables_url: str = TABLES_URL
    workers: int = 4
    # The maximum number of attempts for one file.
    attempts: int = 6
    # Seconds before the first retry. The delay doubles with each further one.
    initial_backoff: float = 1.0
    # Seconds without data before an attempt fails.
    timeout: float = 60.0


def call_with_retries[Result](
    operation: Callable[[], Result], description: str, source: Source, cancelled: threading.Event
) -> Result:
    """Return `operation()`, retrying with exponential backoff up to `source.attempts` or until `cancelled`."""
    attempts, backoff = count(1), source.initial_backoff
    while True:
        try:
            return operation()
        except RETRYABLE_ERRORS as error:
            if next(attempts) >= source.attempts or cancelled.wait(backoff):
                cause = str(error).rstrip(".") or type(error).__name__
                raise UserError(f"Cannot download {description}: {cause}.") from None
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)


def download_table(path: Path, source: Source) -> None:
    """Download and verify the official table that is named like `path`, unless `path` exists."""
    directory, expected_digest = OFFICIAL_TABLES[path.name]
    url = f"{source.tables_url.rstrip('/')}/{directory}/{path.name}"

    def fetch_content() -> bytes:
        response = requests.get(url, timeout=source.timeout)
        response.raise_for_status()
        if (digest := hashlib.sha256(response.content).hexdigest()) != expected_digest:
            raise IntegrityError(f"expected SHA-256 {expected_digest}, got {digest}")
        return bytes(response.content)

    if not path.exists():
        write_atomically(path, call_with_retries(fetch_content, url, source, threading.Event()))


class SceneArchive:
    """One scene's remote zip file. An error closes it, so that the next attempt uses a new connection."""

    def __init__(self, scene: str, source: Source) -> None:
        self.url, self._timeout = f"{source.scenes_url.rstrip('/')}/{scene}.zip", source.timeout
        self._session = requests.Session()
        # Byte ranges refer to the stored file, so the server must not compress it.
        self._session.headers["Accept-Encoding"] = "identity"
        self._zip: RemoteZip | None = None

    def read_member_sizes(self) -> dict[str, int]:
        """Return each member's uncompressed size in bytes, by name."""
        with self._open() as archive:
            return {member.filename: member.file_size for member in archive.infolist()}

    def extract_member(self, name: str, path: Path) -> None:
        """Write a member to `path` atomically, after its CRC-32 and size have been verified."""
        with self._open() as archive, atomic_write_path(path) as temporary_path:
            with archive.open(name) as member, temporary_path.open("wb") as file:
                shutil.copyfileobj(member, file)
            size, expected_size = temporary_path.stat().st_size, archive.getinfo(name).file_size
            if size != expected_size:
                raise IntegrityError(f"expected {expected_size} bytes, got {size}")

    def close(self) -> None:
        """Close the connection. A later call opens a new one."""
        if self._zip:
            self._zip.close()
        self._zip = None
        self._session.close()

    @contextmanager
    def _open(self) -> Iterator[RemoteZip]:
        try:
            # The official host supports HEAD and absolute ranges. Its support for suffix ranges is unconfirmed.
            self._zip = self._zip or RemoteZip(
                self.url,
                session=self._session,
                support_suffix_range=False,
                timeout=self._timeout,
                allow_redirects=True,
            )
            yield self._zip
        except BaseException:
            self.close()
            raise
