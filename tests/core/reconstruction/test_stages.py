"""Resuming, invalidation and the protection of other files."""

import pytest

import core
from core.reconstruction.stages import Stage, open_stage_runner

SECOND = Stage("second", ("second.txt",))
FIRST = Stage("first", ("first.txt",), (SECOND,))


def run_stages(directory, first_option=0, second_option=0, interrupted=None):
    """Return the names of the stages that were computed."""
    computed = []
    with open_stage_runner(directory, lambda line: None) as runner:
        for stage, option in ((FIRST, first_option), (SECOND, second_option)):

            def write_files(staging, stage=stage, option=option):
                (staging / stage.patterns[0]).write_text(str(option))
                if stage is interrupted:
                    raise KeyboardInterrupt
                computed.append(stage.name)
                return [stage.name, option]

            assert runner.run(stage, {"option": (option,)}, write_files) == [stage.name, option]
    return computed


def test_only_stale_stages_are_computed(tmp_path):
    assert run_stages(tmp_path) == ["first", "second"]
    assert run_stages(tmp_path) == []
    assert run_stages(tmp_path, 0, 1) == ["second"]
    assert run_stages(tmp_path, 1, 1) == ["first", "second"]
    (tmp_path / "second.txt").unlink()
    assert run_stages(tmp_path, 1, 1) == ["second"]


def test_interruption_keeps_finished_stages_and_no_stale_file(tmp_path):
    run_stages(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path, 1, interrupted=SECOND)
    assert not (tmp_path / "second.txt").exists()
    assert run_stages(tmp_path, 1) == ["second"]


def test_interrupted_first_stage_leaves_no_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path / "out", interrupted=FIRST)
    assert not (tmp_path / "out").exists()


def test_foreign_file_of_a_later_stage_is_refused_before_any_work(tmp_path):
    (tmp_path / "second.txt").write_text("foreign")
    with pytest.raises(core.UserError, match=r"second\.txt exists and was not written"):
        run_stages(tmp_path, interrupted=FIRST)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["foreign"]


def test_edited_output_is_neither_reused_nor_replaced(tmp_path):
    run_stages(tmp_path)
    (tmp_path / "first.txt").write_text("edited")
    with pytest.raises(core.UserError, match=r"first\.txt was modified"):
        run_stages(tmp_path)
    assert (tmp_path / "first.txt").read_text() == "edited"


def test_concurrent_run_is_refused(tmp_path):
    with open_stage_runner(tmp_path, print), pytest.raises(core.UserError, match="Another process"):
        run_stages(tmp_path)
