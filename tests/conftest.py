"""Fixtures that several test packages use."""

import shutil

import pytest

from core import LabelledViews, write_capture
from plugins.datasets.hypersim.writer import write_collection
from tests.helpers.cli import assert_cli_succeeds
from tests.helpers.rooms import make_room_views, make_room_window


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "evidence"
    assert_cli_succeeds("train", "--plugin", "evidence_residual", "--preset", "smoke", "--out", path)
    return path


@pytest.fixture(scope="session")
def legacy_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "legacy"
    assert_cli_succeeds("train", "--preset", "smoke", "--out", path)
    return path


@pytest.fixture(scope="session")
def hypersim_original(tmp_path_factory):
    partitions = ("train", "train", "val", "test", "test", "test")
    scenes = {
        f"ai_900_00{index}": (partition, make_room_views(index)) for index, partition in enumerate(partitions)
    }
    return write_collection(tmp_path_factory.mktemp("hypersim"), scenes)


@pytest.fixture
def hypersim(hypersim_original, tmp_path):
    """Six rooms of eight frames in Hypersim's layout: ai_900_000-1 are train, 2 is val and 3-5 are test."""
    return shutil.copytree(hypersim_original, tmp_path / "hypersim")


@pytest.fixture
def capture(tmp_path):
    """Four images of a room, as a directory with a transforms.json."""
    return write_capture(tmp_path / "capture", LabelledViews(make_room_window(image_size=(48, 64)).context))
