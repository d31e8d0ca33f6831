"""Plan and run the concurrent download of selected members of Hypersim's zip archives."""

import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from core.errors import UserError, format_suggestion
from core.progress import progress_bar
from plugins.datasets.hypersim.layout import (
    LABEL_MAPS,
    POSE_COMPONENTS,
    SCENE_TABLE,
    SPLIT_TABLE,
    get_frame_path,
    get_pose_path,
)
from plugins.datasets.hypersim.metadata import SceneListing, get_known_fault, read_scene_listings
from plugins.datasets.hypersim.remote import (
    OFFICIAL_TABLES,
    SceneArchive,
    Source,
    call_with_retries,
    download_table,
)

GIB = 2**30


class ScenePlan(NamedTuple):
    """The download plan of one scene."""

    scene: str
    # The size in bytes of each member to download, by name.
    members: dict[str, int]
    # The numbers of requested members that are already on disk, and that the archive lacks.
    on_disk: int
    unpublished: int

    @property
    def size(self) -> int:
        """The total size of `members`, in bytes."""
        return sum(self.members.values())


def download_hypersim(
    root: str | Path,
    *,
    partitions: Collection[str] = ("train", "val"),
    scenes: Collection[str] = (),
    encoding: str = "tonemap",
    all_trajectories: bool = False,
    keep_free_gib: float = 100.0,
    dry_run: bool = False,
    source: Source | None = None,
) -> list[ScenePlan]:
    """Download the official tables and the selected scenes, and return the plan of each scene.

    Args:
        root: The output directory. Files in it that have the archive's size are kept.
        partitions: The official partitions to download, if `scenes` is empty.
        scenes: The names of the scenes to download.
        encoding: The preview encoding: "tonemap", "gamma" or "color".
        all_trajectories: Whether to download every trajectory of a scene, and not only its first.
        keep_free_gib: The disk space that must stay free, in GiB.
        dry_run: Whether to return the plans without writing anything.
        source: Mirrors, and the concurrency, retry and timeout settings.
    """
    root, source = Path(root), source or Source()
    with TemporaryDirectory() as temporary_directory:
        table_directory = Path(temporary_directory) if dry_run and not (root / SPLIT_TABLE).exists() else root
        for name in [SPLIT_TABLE] if dry_run else OFFICIAL_TABLES:
            download_table(table_directory / name, source)
        listings = read_scene_listings(table_directory)
    for scene in set(scenes) - listings.keys():
        raise UserError(f"Hypersim has no public scene '{scene}'. {format_suggestion(scene, listings)}")
    requested_members = {
        scene: _list_requested_members(scene, listing, encoding, all_trajectories)
        for scene, listing in listings.items()
        if (scene in scenes if scenes else listing.partition in partitions)
    }
    downloader = _Downloader(root, source, keep_free_gib * GIB)
    plans = downloader.plan_scenes(requested_members)
    if not dry_run:
        downloader.download_scenes([plan for plan in plans if plan.members])
    return plans


def get_free_bytes(directory: Path) -> int:
    """Return the free space of the file system that holds, or will hold, `directory`."""
    return shutil.disk_usage(next(filter(Path.exists, (directory, *directory.resolve().parents)))).free


def _list_requested_members(scene: str, listing: SceneListing, encoding: str, all_trajectories: bool) -> list[str]:
    """Build member names from the split table. None comes from an archive, which rules out path traversal."""
    cameras = list(listing.trajectories)
    # Training replaces a faulty first trajectory with the first that has no known fault.
    default_cameras = {cameras[0], *[camera for camera in cameras if not get_known_fault(scene, camera)][:1]}
    names = [SCENE_TABLE]
    for camera in cameras if all_trajectories else sorted(default_cameras):
        names += [get_pose_path(camera, component) for component in POSE_COMPONENTS]
        names += [
            get_frame_path(camera, number, modality)
            for number in listing.trajectories[camera]
            for modality in (encoding, *LABEL_MAPS)
        ]
    return [f"{scene}/{name}" for name in names]


class _Downloader:
    """Process `source.workers` scenes concurrently, each in a thread with its own connection."""

    def __init__(self, root: Path, source: Source, min_free_bytes: float) -> None:
        self._root, self._source, self._min_free_bytes = root, source, min_free_bytes
        self._cancelled, self._lock = threading.Event(), threading.Lock()
        # The bytes that each scene in progress has yet to write.
        self._reserved_bytes: dict[str, int] = {}

    def plan_scenes(self, requested_members: dict[str, list[str]]) -> list[ScenePlan]:
        with progress_bar("Listing archives", len(requested_members)) as bar, self._start_pool() as pool:
            futures = [pool.submit(self._plan_scene, *item) for item in requested_members.items()]
            for future in as_completed(futures):
                future.result()
                bar.advance()
        return [future.result() for future in futures]

    def download_scenes(self, plans: list[ScenePlan]) -> None:
        errors, file_count = [], sum(len(plan.members) for plan in plans)
        with progress_bar("Downloading files", file_count) as bar, self._start_pool() as pool:
            for future in as_completed([pool.submit(self._download_scene, plan, bar.advance) for plan in plans]):
                if error := future.result():
                    errors.append(error)
                # One corrupt archive must not block the others, but many failures indicate an outage.
                if len(errors) > self._source.workers:
                    break
        if errors:
            raise UserError(
                "\n".join([*sorted(errors), "Complete files are kept. Run the command again to resume."])
            )

    def _plan_scene(self, scene: str, names: list[str]) -> ScenePlan:
        with closing(SceneArchive(scene, self._source)) as archive:
            sizes = call_with_retries(archive.read_member_sizes, archive.url, self._source, self._cancelled)
        paths = {name: self._root / name for name in names if name in sizes}
        if not paths:
            raise UserError(f"{archive.url} contains none of the files of {scene}.")
        members = {
            name: sizes[name]
            for name, path in paths.items()
            if not path.is_file() or path.stat().st_size != sizes[name]
        }
        return ScenePlan(scene, members, len(paths) - len(members), len(names) - len(paths))

    def _download_scene(self, plan: ScenePlan, advance_progress: Callable[[], None]) -> str | None:
        """Return the error message of the first member that fails, or None."""
        with self._reserve_disk_space(plan), closing(SceneArchive(plan.scene, self._source)) as archive:
            for name, size in plan.members.items():
                if self._cancelled.is_set():
                    break
                try:
                    extract = partial(archive.extract_member, name, self._root / name)
                    call_with_retries(extract, f"{name} from {archive.url}", self._source, self._cancelled)
                except UserError as error:
                    return str(error)
                with self._lock:
                    self._reserved_bytes[plan.scene] -= size
                    advance_progress()
        return None

    @contextmanager
    def _reserve_disk_space(self, plan: ScenePlan) -> Iterator[None]:
        with self._lock:
            remaining_bytes = get_free_bytes(self._root) - sum(self._reserved_bytes.values()) - plan.size
            if remaining_bytes < self._min_free_bytes:
                raise UserError(
                    f"Downloading {plan.scene} would leave {remaining_bytes / GIB:.1f} GiB free at {self._root}, "
                    f"and {self._min_free_bytes / GIB:g} GiB must stay free. Free some space or lower "
                    "--keep-free, then run the command again. Complete files are kept."
                )
            self._reserved_bytes[plan.scene] = plan.size
        try:
            yield
        finally:
            with self._lock:
                del self._reserved_bytes[plan.scene]

    @contextmanager
    def _start_pool(self) -> Iterator[ThreadPoolExecutor]:
        """Yield a pool whose threads stop after their current file when the block exits, even on an interrupt."""
        self._cancelled.clear()
        pool = ThreadPoolExecutor(self._source.workers)
        try:
            yield pool
        finally:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)
