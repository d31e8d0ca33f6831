"""The ablation's table: each row's test metrics, and paired confidence intervals over seeds and scenes."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from jaxtyping import Float
from scipy import stats

from core.extension import TEST, VALIDATION, Metrics
from plugins.video_memory.ablation.rows import BASELINE
from plugins.video_memory.revisit_metrics import ANCHOR_COPY_ROW, MODEL_ROW, NO_CONTEXT_ROW

# One run's metrics by split, predictor and scene.
type Scores = dict[str, dict[str, dict[str, Metrics]]]

HEADINGS = ("Row", "Validation MSE", "MSE", "PSNR", "SSIM", "MSE change, %", "PSNR change, dB")


def compute_crossed_interval(values: Float[np.ndarray, "seed scene"]) -> tuple[float, float | None]:
    """Return the mean and the half-width of its 95% interval, counting the variation of both seeds and scenes.

    The variances of the seed and scene means are added, with Welch's degrees of freedom. This is conservative.
    """
    if min(values.shape) < 2:
        return float(values.mean()), None
    counts = np.array(values.shape)
    variances = np.array([values.mean(1).var(ddof=1), values.mean(0).var(ddof=1)]) / counts
    if not variances.any():
        return float(values.mean()), 0.0
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return float(values.mean()), float(stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variances.sum()))


@attrs.frozen
class RowResult:
    """A row's revisit tail on the test split. Changes are from its reference, as a mean and a 95% half-width."""

    validation_mse: float
    mse: float
    psnr: float
    ssim: float
    reference: str
    mse_change_percent: tuple[float, float | None]
    psnr_change: tuple[float, float | None]


@attrs.frozen
class Ablation:
    """The result of every row, and the name of the `best` row by validation MSE."""

    rows: dict[str, RowResult]
    best: str
    steps: int
    seeds: int
    test_scenes: int
    uncertainty_leaves_denoiser_unchanged: bool

    def format_rows(self) -> list[list[str]]:
        """Return the cells of each row, in the order of `HEADINGS`."""

        def format_change(name: str, mean: float, half_width: float | None, digits: int) -> str:
            interval = "" if half_width is None else f" ± {half_width:.{digits}f}"
            return "" if name == BASELINE else f"{mean:+.{digits}f}{interval}"

        return [
            [
                name if row.reference == BASELINE else f"{name} (against {row.reference})",
                *(f"{row.validation_mse:.5f}", f"{row.mse:.5f}", f"{row.psnr:.2f}", f"{row.ssim:.3f}"),
                format_change(name, *row.mse_change_percent, 1),
                format_change(name, *row.psnr_change, 2),
            ]
            for name, row in self.rows.items()
        ]

    def format_notes(self) -> list[str]:
        """Return the lines that follow the table."""
        ratio = self.rows[self.best].mse / self.rows[BASELINE].mse
        comparison = "identical to" if self.uncertainty_leaves_denoiser_unchanged else "different from"
        return [
            f"Revisit tail of {self.test_scenes} test scenes; seeds: {self.seeds}; steps a run: {self.steps}.",
            f"Best on validation: {self.best}, with {ratio:.3f} of the baseline's test MSE.",
            f"With the uncertainty term, the denoiser's weights are {comparison} the baseline's.",
        ]

    def format_markdown(self) -> str:
        """Return the table and its notes."""
        lines = [HEADINGS, ["---"] * len(HEADINGS), *self.format_rows()]
        return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *self.format_notes(), ""])


def build_table(
    scores: Mapping[str, Sequence[Scores]], references: Mapping[str, str], *, steps: int, identical: bool
) -> Ablation:
    """Compare each row of `scores` with its entry in `references`, paired by seed and scene."""

    def get_values(
        name: str, metric: str, split: str = TEST, predictor: str = MODEL_ROW
    ) -> Float[np.ndarray, "seed scene"]:
        return np.array(
            [[scene.get(metric, np.nan) for scene in run[split][predictor].values()] for run in scores[name]]
        )

    def build_row_result(name: str, predictor: str = MODEL_ROW) -> RowResult:
        mse, psnr, ssim = (get_values(name, metric, TEST, predictor) for metric in ("mse", "psnr", "ssim"))
        reference = references[name]
        return RowResult(
            validation_mse=float(get_values(name, "mse", VALIDATION, predictor).mean()),
            mse=float(mse.mean()),
            psnr=float(psnr.mean()),
            ssim=float(ssim.mean()),
            reference=reference,
            mse_change_percent=compute_crossed_interval(
                100 * (mse - get_values(reference, "mse")) / get_values(reference, "mse").mean()
            ),
            psnr_change=compute_crossed_interval(psnr - get_values(reference, "psnr")),
        )

    rows = {name: build_row_result(name) for name in scores}
    best = min(rows, key=lambda name: rows[name].validation_mse)
    rows |= {
        "baseline, no context": build_row_result(BASELINE, NO_CONTEXT_ROW),
        ANCHOR_COPY_ROW: build_row_result(BASELINE, ANCHOR_COPY_ROW),
    }
    seeds, scenes = get_values(BASELINE, "mse").shape
    return Ablation(rows, best, steps, seeds, scenes, identical)
