"""The audit reports in headless Chromium. Screenshots are left in each test's temporary directory."""

import shutil
from pathlib import Path

import pytest

import core
from contracts.samples import Case, sample_views
from core.auditing.diagnostics import DIAGNOSTICS
from tests.helpers.browser import open_page
from tests.helpers.rooms import make_room_views
from tests.helpers.support import make_exact_state

pytestmark = pytest.mark.slow

MARKUP_NAME = '<img src=x onerror="document.title=1">{{7*7}}&amp;'


@pytest.fixture
def page():
    with open_page() as page:
        yield page
        assert not page.errors
        assert not page.external_urls


def open_report(page, report_file, directory):
    """Open a copy of the report, away from every other file, and require that all its images are embedded."""
    page.goto(Path(shutil.copy(report_file, directory)).as_uri())
    page.screenshot(path=directory / "report.png", full_page=True)
    assert page.evaluate(
        "[...document.images].every(image => image.src.startsWith('data:') && image.naturalWidth > 0)"
    )


def test_run_report_opens_offline_and_escapes_names(page, smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / MARKUP_NAME)
    data = core.write_capture(tmp_path / "data" / MARKUP_NAME, sample_views(Case(batch=1), 6))
    open_report(page, core.audit(run, data).report_file, tmp_path)

    assert page.title() == f"Audit of {MARKUP_NAME}"
    assert page.inner_text("summary").startswith(MARKUP_NAME)
    assert page.locator("#diagnostics tr").count() == len(DIAGNOSTICS)
    expected_captions = {
        "view 3",
        "photograph",
        "support",
        "evidence only",
        "completion gate",
        "from view 3",
        "losses",
    }
    assert expected_captions <= set(page.locator("figcaption").all_inner_texts())

    def get_visible_slices():
        return page.eval_on_selector_all(
            ".slices img:visible", "images => images.map(image => image.dataset.index)"
        )

    assert get_visible_slices() == ["4"] * 4
    page.get_by_label("slice", exact=True).fill("1")
    assert get_visible_slices() == ["1"] * 4


def test_state_report_opens_with_the_answer_and_escapes_names(page, tmp_path):
    path, names = tmp_path / "state.safetensors", [f"{index}{MARKUP_NAME}" for index in range(3)]
    state = make_exact_state(make_room_views(count=3), confidence=0)
    core.save_state(state, path, frames=names, left_out={MARKUP_NAME: MARKUP_NAME})
    result = core.audit(path)
    open_report(page, result.report_file, tmp_path)

    assert page.title() == "Audit of state.safetensors"
    assert page.locator("#answer li").all_inner_texts() == result.coverage.format_summary()
    assert page.locator("#left-out td").all_inner_texts() == [MARKUP_NAME] * 2
    bar, segment = (page.locator(f"#support .bar{suffix}").last.bounding_box() for suffix in ("", " .unobserved"))
    expected_fraction = result.coverage.support["new viewpoints"]["unobserved"]
    assert segment["width"] / bar["width"] == pytest.approx(expected_fraction, abs=0.01)
    assert bar["y"] < page.viewport_size["height"]
