"""After any failure, resuming from the latest intact checkpoint gives the same final weights."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

import core
from core import UserError
from core.io import read_header
from core.runs.freezing import read_frozen_record
from core.runs.logs import read_log
from core.training.distributed import DistributedContext
from core.training.trainer import Trainer
from plugins.datasets.hypersim.boundary import read_ledger
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import ROOT
from tests.helpers.runs import load_run_weights

ARGUMENTS = ("train", "--preset", "smoke", "--set", "checkpoint_every=3")


class Killed(BaseException):
    pass


@pytest.fixture
def unfinished_run(legacy_run, tmp_path):
    """A run with checkpoints of steps 6 and 8, and no final weights."""
    assert_cli_succeeds(*ARGUMENTS, "--out", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    return tmp_path


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt", [truncate_file, flip_bit])
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(corrupt, unfinished_run, legacy_run, caplog):
    corrupt(unfinished_run / "checkpoint.safetensors")
    assert_cli_succeeds("train", "--resume", unfinished_run)
    assert "checkpoint.safetensors is damaged" in caplog.text
    torch.testing.assert_close(load_run_weights(unfinished_run), load_run_weights(legacy_run), rtol=0, atol=0)
    assert read_header(unfinished_run / "checkpoint.previous.safetensors", "checkpoint")["step"] == 6


def test_a_run_whose_checkpoints_are_all_damaged_does_not_silently_start_again(unfinished_run):
    for path in unfinished_run.glob("checkpoint*"):
        truncate_file(path)
    assert "is damaged" in assert_cli_fails("train", "--resume", unfinished_run)


@pytest.mark.parametrize("disk_is_full", [True, False], ids=["full", "killed"])
@pytest.mark.parametrize(("name", "count"), [("checkpoint", 1), ("checkpoint", 2), ("model", 1)])
def test_a_write_that_is_interrupted_loses_nothing(disk_is_full, name, count, legacy_run, tmp_path, monkeypatch):
    matches = []

    def fail_write(path):
        matches.append(path.name.endswith(f"{name}.safetensors"))
        if sum(matches) == count:
            # A killed process has no chance to remove its temporary file.
            path.with_name(f".1.partial.{name}.safetensors").write_bytes(b"truncated")
            raise OSError(errno.ENOSPC, "No space left on device") if disk_is_full else Killed

    monkeypatch.setattr("core.io.atomic.sync_file", fail_write)
    if disk_is_full:
        message = assert_cli_fails(*ARGUMENTS, "--out", tmp_path)
        assert all(part in message for part in ("No space", f"{name}.safetensors", "--resume"))
    else:
        with pytest.raises(Killed):
            assert_cli_succeeds(*ARGUMENTS, "--out", tmp_path)
    monkeypatch.undo()
    assert_cli_succeeds("train", "--resume", tmp_path)
    torch.testing.assert_close(load_run_weights(tmp_path), load_run_weights(legacy_run), rtol=0, atol=0)
    assert not list(tmp_path.glob("*partial*"))


@pytest.mark.parametrize("tail", [b'{"step": 9, "lo', b'{"step": 9, "lo\n', b"\0\0\0\n", b'{"\xc3', b"1\n"])
def test_a_torn_last_log_line_does_not_block_a_resume(unfinished_run, tail):
    rows = read_log(unfinished_run)
    with (unfinished_run / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    assert_cli_succeeds("train", "--resume", unfinished_run)
    assert [json.loads(line) for line in (unfinished_run / "metrics.jsonl").read_text().splitlines()] == rows


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_tensorboard_gives_one_error(tmp_path, monkeypatch):
    open_path = Path.open

    def open_events_on_full_device(path, *arguments, **options):
        return open_path(Path("/dev/full") if "tfevents" in path.name else path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_events_on_full_device)
    (message,) = assert_cli_fails(*ARGUMENTS, "--out", tmp_path).splitlines()
    assert "No space left" in message
    assert "--resume" in message


def test_weights_that_are_not_finite_never_reach_a_checkpoint(tmp_path, monkeypatch):
    update = Trainer.update

    def update_with_nan(trainer, steps):
        yield from update(trainer, steps)
        if steps.stop == 6:
            next(trainer.model.parameters()).data[0] = torch.nan

    monkeypatch.setattr(Trainer, "update", update_with_nan)
    assert "not finite: the weights" in assert_cli_fails(*ARGUMENTS, "--out", tmp_path)
    monkeypatch.undo()
    assert_cli_succeeds("train", "--resume", tmp_path)


def test_processes_that_cannot_share_an_update_are_refused():
    with pytest.raises(UserError, match="accumulation=3"):
        Trainer(core.load_config(preset="smoke"), core.Registry(), DistributedContext(0, 3))


@pytest.mark.parametrize("version", sorted((ROOT / "tests/fixtures").glob("format_*")), ids=lambda path: path.name)
def test_stored_runs_states_and_ledgers_of_every_format_still_open(version, capture, tmp_path):
    stored = Path(shutil.copytree(version, tmp_path / "stored"))
    for path in stored.glob("*.safetensors"):
        state = core.load_state(path)
        image = core.render(state, state.context_cameras.resized(2, 3)).rgb.flatten()
        expected = read_header(path, "state")["notes"]["picture"]
        assert image.tolist() == pytest.approx(expected, abs=1e-4)
    assert read_ledger(stored)["hashes"] == read_frozen_record(core.Run(stored / "run"))["hashes"]
    core.encode(stored / "run", capture)
    (stored / "run/model.safetensors").unlink()
    assert_cli_succeeds("train", "--resume", stored / "run")
    torch.testing.assert_close(load_run_weights(stored / "run"), load_run_weights(version / "run"), rtol=0, atol=0)


@pytest.mark.slow
def test_workers_change_no_weight(legacy_run, tmp_path):
    assert_cli_succeeds("train", "--preset", "smoke", "--set", "workers=2", "--out", tmp_path)
    torch.testing.assert_close(load_run_weights(tmp_path), load_run_weights(legacy_run), rtol=0, atol=1e-5)
