"""Trains the base model and every row of the ablation. Finished runs are reused."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import attrs
import torch

from core.config import PLUGIN_SECTIONS, RunConfig, merge_mappings, unstructure
from core.errors import UserError
from core.extension import TEST, VALIDATION, Dataset, Metrics
from core.io import load_tensors, read_versioned_json, write_output_directory, write_versioned_json
from core.progress import Bar, progress_bar
from core.registry import Registry
from core.runs import Run, build_dataset, load_config, select_by_prefix
from core.scoring import aggregate_metrics
from core.training import resume, train
from plugins.video_memory.ablation.rows import BASELINE, UNCERTAINTY, Row, build_combined_rows, build_method_rows
from plugins.video_memory.ablation.table import Ablation, Scores, build_table
from plugins.video_memory.config import VideoConfig
from plugins.video_memory.model import VideoMemory
from plugins.video_memory.revisit_metrics import MODEL_ROW, generate_revisit_tail, score_tail

# Fine-tuning uses these fractions of the base run's learning rate, and by default of its steps.
LEARNING_RATE_FRACTION, STEP_FRACTION = 0.25, 0.1


def ablate(
    base: RunConfig,
    output_directory: str | Path,
    *,
    steps: int | None = None,
    seeds: int = 3,
    windows: int = 128,
    registry: Registry | None = None,
) -> Ablation:
    """Train the config `base`, fine-tune it with each method, and write `table.md` and `table.json`.

    Each row has `seeds` runs of `steps` steps in `output_directory`, scored on `windows` windows per split.
    """
    output_directory, registry = Path(output_directory), registry or Registry()
    if base.model != VideoMemory.name:
        raise UserError(f"The ablation trains {VideoMemory.name}, but the config names {base.plugin}.")
    if base.options["memory_grid"]:
        raise UserError("The ablation adds a spatial memory in rows of their own. Set options.memory_grid=null.")
    with write_output_directory(output_directory, ["table.json", "table.md"]) as staging_directory:
        ablation = _run_study(base, output_directory, steps, seeds, windows, registry)
        write_versioned_json(staging_directory / "table.json", attrs.asdict(ablation))
        (staging_directory / "table.md").write_bytes(ablation.format_markdown().encode())
    return ablation


def _run_study(
    base: RunConfig, output_directory: Path, steps: int | None, seeds: int, windows: int, registry: Registry
) -> Ablation:
    dataset = build_dataset(base.data, registry)
    window_indices = {split: dataset.spread(split, windows) for split in (VALIDATION, TEST)}
    base_directory = output_directory / "base"
    # A study that was started before `revision` existed continues at revision 1.
    if (base_directory / "run.json").exists() and "revision" not in Run(base_directory).config.options:
        base = attrs.evolve(base, options={**base.options, "revision": 1})
    base_run = _train_or_resume(attrs.evolve(base, data=dataset.data), base_directory, registry)
    study = _Study(
        base_run, dataset, window_indices, steps or max(1, round(STEP_FRACTION * base.steps)), seeds, registry
    )

    rows = build_method_rows(base, study.load_model(base_run))
    scores = study.score_rows(rows)
    errors = {
        name: fmean(metrics["mse"] for run in runs for metrics in run[VALIDATION][MODEL_ROW].values())
        for name, runs in scores.items()
    }
    combined = build_combined_rows(rows, errors)
    scores |= study.score_rows(combined)
    references = {name: row.reference for name, row in (rows | combined).items()}
    return build_table(
        scores, references, steps=study.steps, identical=study.have_identical_denoisers(BASELINE, UNCERTAINTY)
    )


@attrs.frozen
class _Study:
    base: Run
    dataset: Dataset
    windows: Mapping[str, list[int]]
    steps: int
    seeds: int
    registry: Registry

    def score_rows(self, rows: Mapping[str, Row]) -> dict[str, list[Scores]]:
        """Train and score one seed of every row before the next, so that a partial study is comparable."""
        scores: dict[str, list[Scores]] = {name: [] for name in rows}
        for seed in range(self.seeds):
            for name, row in rows.items():
                run = _train_or_resume(
                    self._build_config(row, seed), self._get_run_directory(name, seed), self.registry
                )
                scores[name].append(self._load_or_compute_scores(run, controls=name == BASELINE))
        return scores

    def have_identical_denoisers(self, *names: str) -> bool:
        """Return whether the two rows `names` have bit-identical denoiser weights for every seed."""
        for seed in range(self.seeds):
            first, second = (
                select_by_prefix(
                    load_tensors(Run(self._get_run_directory(name, seed)).weights, "weights")[0], "model.denoiser"
                )
                for name in names
            )
            if not all(torch.equal(weight, second[key]) for key, weight in first.items()):
                return False
        return True

    def load_model(self, run: Run) -> VideoMemory:
        """Return a run's trained model."""
        model = run.load_model(device=self.base.config.device, registry=self.registry)
        assert isinstance(model, VideoMemory)
        return model

    def _get_run_directory(self, name: str, seed: int) -> Path:
        return self.base.path.parent / name / f"seed_{seed}"

    def _build_config(self, row: Row, seed: int) -> RunConfig:
        base = self.base.config
        values: dict[str, Any] = unstructure(base) | {name: {} for name in PLUGIN_SECTIONS}
        # No fine-tuning run has the base run's seed, which would repeat its data order.
        values |= {"seed": base.seed + 1 + seed, "steps": self.steps, "start_from": str(self.base.path.resolve())}
        values |= {"losses": {"retrieval_uncertainty": False}, "validation_windows": 1}
        values["options"] = _get_stored_options(self.base)
        values["optimizer"]["learning_rate"] *= LEARNING_RATE_FRACTION
        overrides = [f"{key}={json.dumps(value)}" for key, value in merge_mappings(values, row.changes).items()]
        return load_config(overrides=overrides, registry=self.registry)

    def _load_or_compute_scores(self, run: Run, *, controls: bool) -> Scores:
        path = run.path / "revisits.json"
        if not path.exists() or read_versioned_json(path)["windows"] != self.windows:
            model = self.load_model(run)
            with progress_bar(f"Scoring {run.path}", sum(map(len, self.windows.values()))) as bar:
                scores = {split: self._score_scenes(model, split, controls, bar) for split in self.windows}
            write_versioned_json(path, {"windows": self.windows, "scores": scores})
        stored: Scores = read_versioned_json(path)["scores"]
        return stored

    def _score_scenes(
        self, model: VideoMemory, split: str, controls: bool, bar: Bar
    ) -> dict[str, dict[str, Metrics]]:
        window_metrics = defaultdict(list)
        for index in self.windows[split]:
            tail = generate_revisit_tail(model, self.dataset.window(split, index), index, controls=controls)
            for row, metrics in score_tail(tail).items():
                window_metrics[row].append((self.dataset.scene_name(split, index), {MODEL_ROW: metrics}))
            bar.advance()
        return {row: aggregate_metrics(windows).scenes for row, windows in window_metrics.items()}


def _get_stored_options(run: Run) -> dict[str, Any]:
    """Return the model options of `run`, with defaults for those that it lacks so that no preset replaces them."""
    return {**unstructure(VideoConfig()), **run.config.options}


def _train_or_resume(config: RunConfig, directory: Path, registry: Registry) -> Run:
    """Train, resume or reuse the run in `directory`. Raise `UserError` if its config differs from `config`."""
    if not (directory / "run.json").exists():
        train(config, directory, registry=registry)
        return Run(directory)
    run = Run(directory)
    stored_config = load_config(directory / "config.yaml", registry=registry, options=_get_stored_options(run))
    # The output directory may have moved, and `start_from` with it.
    stored, requested = (
        unstructure(attrs.evolve(settings, start_from=None)) for settings in (stored_config, config)
    )
    if changed := [key for key in requested if json.dumps(stored[key]) != json.dumps(requested[key])]:
        raise UserError(
            f"{directory} was trained with other settings of {', '.join(changed)}. "
            "Repeat the command that made it, or choose another directory."
        )
    if not run.weights.exists():
        resume(directory, registry=registry)
    return run
