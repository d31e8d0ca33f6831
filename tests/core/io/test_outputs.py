"""No output replaces a foreign file, and a failed write leaves the previous output unchanged."""

import errno
import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from core.errors import UserError
from core.io.outputs import write_output_directory, write_output_file

PATTERNS = ("rgb/*.png", "depth/*.npy", "render.json")
FIRST = {"rgb/0000.png": "a", "rgb/0001.png": "b", "depth/0000.npy": "c"}
SECOND = {"rgb/0000.png": "d", "depth/0000.npy": "e", "depth/0001.npy": "f"}


def create_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def read_visible_files(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return {name: (directory / name).read_text() for name in names if ".scene-state" not in name}


def write_file(path, content):
    with write_output_file(path) as staged_path:
        staged_path.write_text(content)


def write_directory(directory, contents, patterns=PATTERNS):
    with write_output_directory(directory, patterns) as staging_directory:
        create_files(staging_directory, contents)


def test_an_unmodified_output_file_is_replaced(tmp_path):
    for content in ("first", "second", "third"):
        write_file(tmp_path / "new/mesh.ply", content)
    assert read_visible_files(tmp_path) == {"new/mesh.ply": "third"}
    assert sorted(path.name for path in tmp_path.glob("new/*")) == [".mesh.ply.scene-state", "mesh.ply"]


@pytest.mark.parametrize(("was_output", "message"), [(False, "not written by"), (True, "was modified")])
def test_a_foreign_or_modified_file_is_refused_before_the_block_runs(tmp_path, was_output, message):
    if was_output:
        write_file(tmp_path / "mesh.ply", "ours")
    (tmp_path / "mesh.ply").write_text("user")
    with pytest.raises(UserError, match=message), write_output_file(tmp_path / "mesh.ply"):
        pytest.fail("The block ran.")
    assert read_visible_files(tmp_path) == {"mesh.ply": "user"}


def test_a_file_that_appears_during_the_block_is_kept(tmp_path):
    with pytest.raises(UserError, match="not written by"), write_output_file(tmp_path / "a") as staged_path:
        create_files(tmp_path, {"a": "user", staged_path: "ours"})
    assert read_visible_files(tmp_path) == {"a": "user"}


def test_a_symbolic_link_is_followed(tmp_path):
    create_files(tmp_path, {"photo.png": "user"})
    (tmp_path / "link.png").symlink_to("photo.png")
    with pytest.raises(UserError, match="not written by"):
        write_file(tmp_path / "link.png", "ours")
    (tmp_path / "photo.png").unlink()
    write_file(tmp_path / "link.png", "ours")
    assert (tmp_path / "link.png").is_symlink()
    assert (tmp_path / "photo.png").read_text() == "ours"


def test_the_wrong_kind_of_path_is_refused(tmp_path):
    create_files(tmp_path, {"file": "user"})
    with pytest.raises(UserError, match="must be a file"):
        write_file(tmp_path, "ours")
    with pytest.raises(UserError, match="must be a directory"):
        write_directory(tmp_path / "file", FIRST)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "mesh.ply: No space left"),
        (OSError("4096 requested and 12 written"), "mesh.ply: 4096 requested"),
        (None, "no data"),
    ],
)
def test_a_failed_write_gives_one_error_and_keeps_the_previous_file(tmp_path, error, message):
    def write_partially():
        with write_output_file(tmp_path / "mesh.ply") as staged_path:
            staged_path.touch()
            if error:
                raise error

    write_file(tmp_path / "mesh.ply", "first")
    with pytest.raises(UserError, match=message):
        write_partially()
    assert read_visible_files(tmp_path) == {"mesh.ply": "first"}
    write_file(tmp_path / "mesh.ply", "second")


@pytest.mark.parametrize("open_output", [write_output_file, lambda path: write_output_directory(path, PATTERNS)])
def test_an_interrupted_first_write_leaves_nothing(tmp_path, open_output):
    with pytest.raises(KeyboardInterrupt), open_output(tmp_path / "a/b/c"):
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())


def test_a_second_writer_is_refused_and_does_not_disturb_the_first(tmp_path):
    with write_output_directory(tmp_path, PATTERNS) as staging_directory:
        create_files(staging_directory, FIRST)
        with pytest.raises(UserError, match="Another process"):
            write_directory(tmp_path, SECOND)
    assert read_visible_files(tmp_path) == FIRST


def test_a_directory_output_replaces_its_matches_and_keeps_everything_else(tmp_path):
    foreign = {"notes.txt": "user", "rgb/notes.txt": "user"}
    create_files(tmp_path, foreign)
    write_directory(tmp_path, FIRST)
    write_directory(tmp_path, SECOND)
    assert read_visible_files(tmp_path) == foreign | SECOND
    write_directory(tmp_path, {"depth/0000.npy": "g"}, ["depth/*.npy"])
    assert read_visible_files(tmp_path) == foreign | {"rgb/0000.png": "d", "depth/0000.npy": "g"}
    write_directory(tmp_path, FIRST)
    assert read_visible_files(tmp_path) == foreign | FIRST


@pytest.mark.parametrize("name", ["depth/0000.npy", "depth/0007.npy"], ids=["modified", "foreign"])
def test_a_directory_with_a_users_matching_file_is_refused(tmp_path, name):
    write_directory(tmp_path, FIRST)
    create_files(tmp_path, {name: "user"})
    with pytest.raises(UserError, match=name), write_output_directory(tmp_path, PATTERNS):
        pytest.fail("The block ran.")
    assert read_visible_files(tmp_path) == FIRST | {name: "user"}


def test_outputs_nest_and_stay_replaceable_after_their_directory_moves(tmp_path):
    with write_output_directory(tmp_path / "old", ["mesh.ply"]) as staging_directory:
        write_file(staging_directory / "mesh.ply", "first")
    directory = (tmp_path / "old").rename(tmp_path / "new")
    write_directory(directory, {"mesh.ply": "second"}, ["mesh.ply"])
    assert read_visible_files(directory) == {"mesh.ply": "second"}


def test_the_error_of_a_nested_output_names_its_final_path(tmp_path):
    with (
        pytest.raises(UserError, match=re.escape(f"Cannot write {tmp_path / 'mesh.ply'}:")),
        write_output_directory(tmp_path, ["mesh.ply"]) as staging_directory,
    ):
        write_file(staging_directory / "mesh.ply", "")


def test_a_file_output_does_not_replace_a_file_of_a_directory_output(tmp_path):
    write_directory(tmp_path, FIRST)
    with pytest.raises(UserError, match="not written by"):
        write_file(tmp_path / "rgb/0000.png", "plot")


@pytest.mark.parametrize(("name", "is_replaced"), [("outputs/cameras.png", True), ("outputs/mine.png", False)])
def test_only_the_default_plots_of_version_0_1_are_replaceable(tmp_path, name, is_replaced):
    (tmp_path / "outputs").mkdir()
    Figure(figsize=(1, 1)).savefig(tmp_path / name)
    with suppress(UserError):
        write_file(tmp_path / name, "plot")
    assert ((tmp_path / name).read_bytes() == b"plot") == is_replaced


@pytest.mark.parametrize("rename_count", range(8))
def test_an_interrupt_at_any_rename_restores_the_previous_directory(tmp_path, monkeypatch, rename_count):
    write_directory(tmp_path, FIRST)
    rename, calls = Path.rename, []

    def interrupt_once(source, destination):
        calls.append(source)
        if len(calls) == rename_count + 1:
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        write_directory(tmp_path, SECOND)
    assert read_visible_files(tmp_path) == FIRST
    write_directory(tmp_path, SECOND)


def test_the_next_writer_reverts_the_renames_of_a_killed_process(tmp_path):
    write_directory(tmp_path, FIRST)
    program = """
import os, pathlib, sys
from core.io.outputs import write_output_directory
rename = pathlib.Path.rename
def rename_then_exit(source, destination):
    rename(source, destination)
    if destination.suffix == ".png":
        os._exit(9)
pathlib.Path.rename = rename_then_exit
with write_output_directory(sys.argv[1], ["*/*"]) as staging_directory:
    (staging_directory / "rgb").mkdir()
    (staging_directory / "rgb/0000.png").write_text("new")
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 9
    write_directory(tmp_path, {"other.txt": "x"}, [])
    assert read_visible_files(tmp_path) == FIRST | {"other.txt": "x"}


def test_frames_of_version_0_1_are_replaceable_and_a_users_array_among_them_is_not(tmp_path):
    manifest = json.dumps({"format_version": 1, "frames": 2})
    create_files(tmp_path, FIRST | {"render.json": manifest})
    # That version wrote a preview beside each depth map.
    with pytest.raises(UserError, match=r"depth/0000\.npy"):
        write_directory(tmp_path, SECOND)
    create_files(tmp_path, {"preview/depth/0000.png": "p"})
    write_directory(tmp_path, {"depth/0000.npy": "g"}, ["depth/*.npy", "preview/depth/*.png", "render.json"])
    write_directory(tmp_path, SECOND)
    assert read_visible_files(tmp_path) == SECOND


def test_an_audit_of_version_0_1_is_replaceable_and_another_report_is_not(tmp_path):
    create_files(tmp_path, {"audit.json": json.dumps({"findings": {}}), "report.html": "old"})
    with pytest.raises(UserError, match="not written by"):
        write_directory(tmp_path, {"report.html": "new"}, ["audit.json", "report.html"])
    keys = ("format_version", "data", "split", "windows", "findings")
    create_files(tmp_path, {"audit.json": json.dumps(dict.fromkeys(keys, 1))})
    write_directory(tmp_path, {"report.html": "new"}, ["audit.json", "report.html"])
    assert read_visible_files(tmp_path) == {"report.html": "new"}
