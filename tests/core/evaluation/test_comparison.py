import json
import shutil

import numpy as np
import pytest
from PIL import Image

import core
from contracts.samples import Case, sample_views
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.files import edit_json


@pytest.fixture
def run_copies(smoke_run, legacy_run, tmp_path):
    """The two runs with only their first evaluation, under names that contain Rich and TeX markup."""

    def list_later_evaluations(directory, names):
        return [name for name in names if name.isdigit() and name != "001"]

    return [
        shutil.copytree(run, tmp_path / name, ignore=list_later_evaluations)
        for run, name in ((smoke_run, "[red]$a^$"), (legacy_run, "b"))
    ]


def test_compare_prints_a_table_and_writes_a_plot(run_copies, tmp_path):
    output = assert_cli_succeeds("compare", *run_copies, "--out", tmp_path / "plot.png")
    for run in run_copies:
        assert (
            f"{json.loads((run / 'evaluations/001/metrics.json').read_text())['rows']['model']['abs_rel']:.3f} ["
            in output
        )
    assert "[red]$a^$" in output
    assert Image.open(tmp_path / "plot.png").width > 1000
    assert "must end in" in assert_cli_fails("compare", *run_copies, "--out", run_copies[0] / "config.yaml")
    assert_cli_succeeds("compare", *run_copies, "--out", tmp_path / "plot.png")
    Image.new("RGB", (1, 1)).save(tmp_path / "plot.png")
    assert "was modified" in assert_cli_fails("compare", *run_copies, "--out", tmp_path / "plot.png")


def test_intervals_match_the_normal_approximation_and_gaps_are_paired(run_copies):
    values = np.random.default_rng(0).normal(1, 0.2, 400)
    for run, shift in zip(run_copies, (0.01, 0), strict=True):
        scenes = {str(index): {"abs_rel": value + shift} for index, value in enumerate(values)}
        edit_json(
            run / "evaluations/001/metrics.json", lambda content, scenes=scenes: content.update(scenes=scenes)
        )
    comparison = core.compare(run_copies)
    assert list(comparison.intervals) == [str(run_copies[1]), str(run_copies[0])]
    expected = values.mean() + 1.96 * values.std() / 20 * np.array([0, -1, 1])
    assert comparison.intervals[str(run_copies[1])]["abs_rel"] == pytest.approx(expected, abs=0.002)
    assert comparison.gaps[str(run_copies[0])] == pytest.approx([0.01] * 3)


def test_other_protocols_are_refused_until_there_is_a_shared_one(run_copies):
    core.evaluate(run_copies[0], split="test", windows=4)
    shutil.rmtree(run_copies[0] / "evaluations/001")
    assert "split=test" in assert_cli_fails("compare", *run_copies)
    core.evaluate(run_copies[1], split="test", windows=4)
    assert core.compare(run_copies).scenes == 4


def test_data_is_identified_by_its_content_and_not_its_path(run_copies, tmp_path):
    def evaluate_capture(run, directory, seed):
        data = core.write_capture(tmp_path / directory / "scene", sample_views(Case(batch=1, seed=seed), 6))
        return core.evaluate(run, data).metrics_file.parent

    first = evaluate_capture(run_copies[0], "here", 0)
    assert core.compare([first, evaluate_capture(run_copies[1], "moved", 0)]).scenes == 1
    assert "the images or cameras are not" in assert_cli_fails(
        "compare", first, evaluate_capture(run_copies[1], "other", 1)
    )
