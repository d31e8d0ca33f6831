"""The downloader, against a loopback server with injected faults."""

import hashlib
import io
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import pytest

from core import UserError
from plugins.datasets.hypersim.download import GIB, download_hypersim
from plugins.datasets.hypersim.remote import OFFICIAL_TABLES, Source, call_with_retries
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import SAMPLES, needs_samples

SCENES = ("ai_900_000", "ai_900_001", "ai_900_002")
UNREQUESTED_MEMBER = "images/scene_cam_00_final_hdf5/frame.0000.color.hdf5"


class FaultInjectingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, status, headers = self.server, 200, {}
        fault, body = next(server.faults, None), server.files.get(self.path.rpartition("/")[2])
        if body is None or fault == "503":
            status, body = 503 if body else 404, b""
        elif "Range" in self.headers and fault != "ignored range":
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, headers = 206, {"Content-Range": f"bytes {first}-{last}/{len(body)}"}
            body = body[first : last + 1]
        if fault == "stall":
            server.closing.wait(1)
        half = body[: len(body) // 2]
        payload = (
            {"disconnect": half, "short": half, "corrupt": half + bytes(b ^ 1 for b in body[len(half) :])}.get(
                fault, body
            )
            if fault
            else body
        )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(payload if fault == "short" else body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = bool(fault)
        if self.command == "GET":
            server.sent_byte_count += len(payload)
            self.wfile.write(payload)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def build_archive(scene, compression):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name in ("../escaped.jpg", f"{scene.name}/../../escaped.jpg", f"{scene.parent}/escaped.jpg"):
            archive.writestr(name, "outside")
        for path in sorted(scene.rglob("*")):
            archive.write(path, path.relative_to(scene.parent))
        # Last, so that the requested members are not in the tail that is fetched with the directory.
        archive.writestr(f"{scene.name}/{UNREQUESTED_MEMBER}", bytes(2**20), zipfile.ZIP_STORED)
    return buffer.getvalue()


@pytest.fixture
def server(hypersim_original, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler)
    server.faults, server.sent_byte_count, server.closing = iter(()), 0, threading.Event()
    server.handle_error = lambda *_: None
    server.files = {name: (hypersim_original / name).read_bytes() for name in OFFICIAL_TABLES}
    for name, (directory, _) in OFFICIAL_TABLES.items():
        monkeypatch.setitem(OFFICIAL_TABLES, name, (directory, hashlib.sha256(server.files[name]).hexdigest()))
    for scene, compression in zip(
        SCENES, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_DEFLATED), strict=True
    ):
        with monkeypatch.context() as patch:
            # Past this limit zipfile writes 64-bit sizes, offsets and end records.
            patch.setattr(zipfile, "ZIP64_LIMIT", 100 if scene == SCENES[2] else zipfile.ZIP64_LIMIT)
            server.files[f"{scene}.zip"] = build_archive(hypersim_original / scene, compression)
    assert b"PK\x06\x06" in server.files[f"{SCENES[2]}.zip"][-200:]
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def build_command(server, root, *arguments):
    return (
        "data",
        "download",
        "hypersim",
        root,
        "--scenes-url",
        server.url,
        "--tables-url",
        server.url,
        *arguments,
    )


def download(server, root, scenes=SCENES[2:], keep_free_gib=0, **settings):
    source = Source(scenes_url=server.url, tables_url=server.url, initial_backoff=0, **settings)
    return download_hypersim(root, scenes=scenes, keep_free_gib=keep_free_gib, source=source)


def read_files(root, scenes=SCENES):
    return {
        p.relative_to(root): p.read_bytes() for scene in scenes for p in (root / scene).rglob("*") if p.is_file()
    }


def test_only_requested_members_are_written_inside_root(server, hypersim_original, tmp_path):
    expected, root = read_files(hypersim_original), tmp_path / "deep/data"
    size = sum(map(len, expected.values()))
    assert f"78 files of 3 scenes, 0.00 GiB ({size:,} bytes)" in assert_cli_succeeds(
        *build_command(server, root, "--dry-run")
    )
    assert not any(tmp_path.iterdir())
    assert_cli_succeeds(*build_command(server, root, "--keep-free", 0))
    assert read_files(root) == expected
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == len(expected) + 2
    assert not (hypersim_original / "escaped.jpg").exists()
    assert server.sent_byte_count < 2**20
    assert "0 scenes" in assert_cli_succeeds(*build_command(server, root, "--tables-only"))


@pytest.mark.parametrize("fault", ["disconnect", "short", "503", "ignored range", "corrupt"])
@pytest.mark.parametrize("request_number", [0, 3, 4, 12])
def test_faulty_response_is_retried(server, hypersim_original, tmp_path, fault, request_number):
    server.faults = iter([*[None] * request_number, fault, fault])
    download(server, tmp_path)
    assert next(server.faults, "exhausted") == "exhausted"
    assert read_files(tmp_path) == read_files(hypersim_original, SCENES[2:])


def test_stalled_response_times_out(server, tmp_path):
    server.faults = repeat("stall")
    with pytest.raises(UserError, match="timed out"):
        download(server, tmp_path, timeout=0.05, attempts=2)


@pytest.mark.parametrize("fault", ["disconnect", "short", "503", "ignored range", "corrupt"])
def test_failed_download_leaves_complete_files_and_resumes(server, hypersim_original, tmp_path, fault):
    expected = read_files(hypersim_original, SCENES[2:])
    server.faults = iter([*[None] * 20, *[fault] * 99])
    with pytest.raises(UserError, match=r"Cannot download ai_900_002/.*\n.*again"):
        download(server, tmp_path, attempts=2)
    downloaded = read_files(tmp_path)
    assert downloaded
    assert downloaded.items() < expected.items()

    server.faults = iter(())
    (tmp_path / next(iter(downloaded))).write_bytes(b"a partial file")
    (plan,) = download(server, tmp_path)
    assert plan.on_disk == len(downloaded) - 1
    assert read_files(tmp_path) == expected


def test_one_corrupt_member_does_not_stop_other_scenes(server, hypersim_original, tmp_path):
    image = next((hypersim_original / SCENES[0]).rglob("*.jpg")).read_bytes()
    server.files[f"{SCENES[0]}.zip"] = server.files[f"{SCENES[0]}.zip"].replace(image, image[::-1])
    with pytest.raises(UserError, match="Bad CRC-32"):
        download(server, tmp_path, SCENES, attempts=1, workers=1)
    assert image[::-1] not in read_files(tmp_path).values()
    assert read_files(tmp_path, SCENES[1:]) == read_files(hypersim_original, SCENES[1:])


def test_each_scene_must_leave_100_gib_free(server, hypersim_original, tmp_path, monkeypatch):
    free_bytes = 100 * GIB + sum(map(len, read_files(hypersim_original, SCENES[:2]).values()))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda _: usage._replace(free=free_bytes - sum(map(len, read_files(tmp_path).values()))),
    )
    assert "less than --keep-free 100" in assert_cli_succeeds(*build_command(server, tmp_path, "--dry-run"))
    assert "100 GiB must stay free" in assert_cli_fails(*build_command(server, tmp_path, "--workers", 1))
    assert read_files(tmp_path) == read_files(hypersim_original, SCENES[:2])


def test_unknown_scene_missing_archive_and_wrong_digest_are_reported(server, tmp_path):
    assert "nearest is 'ai_900_001'" in assert_cli_fails(*build_command(server, tmp_path, "--scene", "ai_900_01"))
    assert "404" in assert_cli_fails(*build_command(server, tmp_path, "--split", "test", "--attempts", 1))
    server.files = dict.fromkeys(server.files, b"<html>a login page</html>")
    assert "SHA-256" in assert_cli_fails(*build_command(server, tmp_path / "new", "--attempts", 1))
    assert not (tmp_path / "new").exists()


@needs_samples
def test_digests_match_official_tables():
    for name, (_, digest) in OFFICIAL_TABLES.items():
        assert hashlib.sha256((SAMPLES / "hypersim" / name).read_bytes()).hexdigest() == digest


def test_backoff_doubles_up_to_its_limit_and_stops_when_cancelled():
    def fail():
        raise EOFError

    delays, recorder = [], threading.Event()
    recorder.wait = delays.append
    with pytest.raises(UserError, match="Cannot download the file: EOFError"):
        call_with_retries(fail, "the file", Source(attempts=9), recorder)
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]

    (cancelled := threading.Event()).set()
    with pytest.raises(UserError, match="Cannot download"):
        call_with_retries(fail, "the file", Source(attempts=10**9), cancelled)
