"""The kernel cache is never stale, and never required."""

import importlib
import sys

import numpy as np
import pytest

from core.kernels.cache import get_cache_directory
from core.kernels.fingerprint import compute_fingerprint

SOURCES = {
    "cached_constants": "import numpy as np\nSCALE = 2.0\nTABLE = np.array([10.0, 20.0])\nUNUSED = 1\n",
    "cached_primitive": """
from numba import types
from numba.extending import lower_builtin, type_callable

def get_offset(): ...

type_callable(get_offset)(lambda _: lambda: types.float64)
lower_builtin(get_offset)(lambda context, *_: context.get_constant(types.float64, 100.0))
""",
    "cached_helpers": """
import cached_constants
from cached_constants import TABLE
from core.kernels import inlined

def build_adder(addend):
    return inlined(lambda value: value + addend)

add = build_adder(0.5)

@inlined
def transform(value, index=0):
    return add(value * cached_constants.SCALE) + TABLE[index]

def unused():
    return "first"
""",
    "cached_kernel": """
from cached_helpers import transform
from cached_primitive import get_offset
from core.kernels import serial_kernel

@serial_kernel
def run(value):
    return transform(value) + get_offset()
""",
}


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """A function that imports the kernel afresh, after replacing one string in its sources."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)

    def import_kernel(old="", new=""):
        assert any(old in source for source in SOURCES.values())
        for name, source in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("cached_kernel").run

    yield import_kernel
    for name in SOURCES:
        del sys.modules[name]


def count_cache_hits(dispatcher):
    return sum(dispatcher.stats.cache_hits.values())


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("value * cached", "value / cached", 111),
        ("SCALE = 2.0", "SCALE = 3.0", 113.5),
        ("[10.0,", "[11.0,", 113.5),
        ("index=0", "index=1", 122.5),
        ("build_adder(0.5)", "build_adder(1.5)", 113.5),
        ("100.0", "200.0", 212.5),
    ],
    ids=["helper", "module attribute", "array", "default", "closure", "primitive"],
)
def test_an_edit_to_an_inlined_dependency_recompiles(import_kernel, old, new, expected):
    assert import_kernel()(1.0) == 112.5
    assert import_kernel(old, new)(1.0) == expected


def test_unrelated_edits_reuse_the_binary(import_kernel):
    assert import_kernel()(1.0) == 112.5
    for edit in (("UNUSED = 1", "UNUSED = 2"), ('"first"', '"second"'), ("@inlined", "# A comment.\n@inlined")):
        dispatcher = import_kernel(*edit)
        assert (dispatcher(1.0), count_cache_hits(dispatcher)) == (112.5, 1)
    assert (dispatcher(np.float32(2)), count_cache_hits(dispatcher)) == (114.5, 1), (
        "Each signature has its own file."
    )


def test_a_truncated_file_is_recompiled_and_replaced(import_kernel):
    import_kernel()(1.0)
    (path,) = get_cache_directory().iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    for expected_hits in (0, 1):
        dispatcher = import_kernel()
        assert (dispatcher(1.0), count_cache_hits(dispatcher)) == (112.5, expected_hits)


def test_kernels_run_without_a_writable_directory(import_kernel, tmp_path):
    # A regular file blocks the directory for root too, unlike permissions.
    (tmp_path / "cache").touch()
    assert import_kernel()(1.0) == 112.5


def test_compilation_is_reported_on_a_terminal_once(import_kernel, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    for _ in range(2):
        import_kernel()(1.0)
    assert capsys.readouterr().err.count("Compiling the kernel cached_kernel.run") == 1


def test_the_builtin_kernels_depend_on_the_frustum_test(monkeypatch):
    from core.kernels import dispatch
    from core.stereo import photo_consistency, sgm

    threads = (photo_consistency._sweep.thread, sgm._scan.thread)
    before = [compute_fingerprint(thread) for thread in threads]
    monkeypatch.setattr(dispatch.is_in_frustum.py_func, "__code__", (lambda x, y, z, height, width: True).__code__)
    assert [compute_fingerprint(thread) == old for thread, old in zip(threads, before, strict=True)] == [
        False,
        True,
    ]
