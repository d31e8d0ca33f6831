"""`core train`, `core eval`, `core score`, `core freeze` and `core compare`."""

import os
from pathlib import Path
from typing import Any

import click

import core
from core.cli import options
from core.cli.tables import print_report, print_table

lpips = click.option("--lpips", is_flag=True, help="Also compute LPIPS, which needs the lpips extra.")
windows = click.option("--windows", type=click.IntRange(1), help="Score only this many evenly spaced windows.")


@click.command()
@options.run_config
@click.option("--out", type=options.PATH, help="A new directory for the run. The default is under outputs/.")
@click.option("--skip-gates", metavar="REASON", help="Start the main preset without its acceptance gates.")
@click.option("--resume", type=options.PATH, metavar="RUN", help="Continue a run from its last checkpoint.")
@options.plugin_files
def train(resume: Path | None, overrides: tuple[str, ...], plugin_files: tuple[Path, ...], **flags: Any) -> None:
    """Train a model, then print its validation metrics and baselines."""
    if resume and options.filter_given_options(flags):
        raise click.UsageError("--resume continues a run as it was set up, and takes only --set and --plugin-file.")
    registry = options.open_registry(plugin_files)
    if resume:
        report = core.resume(resume, overrides=overrides, registry=registry)
    else:
        out, skip_gates = flags.pop("out"), flags.pop("skip_gates")
        config = options.config_from(registry, overrides=overrides, **flags)
        report = core.train(config, out, skip_gates=skip_gates, registry=registry)
    # Under torchrun, every process has the same report.
    if os.environ.get("RANK", "0") == "0":
        print_report(report)


@click.command("eval")
@click.argument("path", metavar="RUN", type=options.PATH)
@options.evaluation_data
@options.pose_convention
@windows
@lpips
@options.overrides
@options.device
@options.plugin_files
def evaluate(plugin_files: tuple[Path, ...], **arguments: Any) -> None:
    """Score a run and trivial baselines. RUN may be pretrained."""
    print_report(core.evaluate(**arguments, registry=options.open_registry(plugin_files)))


@click.command()
@click.argument("images", type=options.PATH)
@click.option("--data", type=options.PATH, required=True, help="The data set whose test protocol they follow.")
@click.option("--out", type=options.PATH, required=True, metavar="DIR", help="A directory for the metrics.")
@windows
@lpips
@options.overrides
@options.plugin_files
def score(plugin_files: tuple[Path, ...], **arguments: Any) -> None:
    """Score another method's rendered images, as `core eval` would."""
    print_report(core.score_images(**arguments, registry=options.open_registry(plugin_files)))


@click.command()
@click.argument("path", metavar="RUN", type=options.PATH)
def freeze(path: Path) -> None:
    """Record the hashes of a run's config and weights, so that it can be scored on a sealed holdout."""
    record = core.freeze(path)
    print_table(("frozen", "SHA-256"), record["hashes"].items())
    click.echo(f"Checkpoint: {record['checkpoint']['rule']}, from step {record['checkpoint']['step']}")


@click.command()
@click.argument("paths", metavar="RUN...", type=options.PATH, nargs=-1, required=True)
@click.option("--out", type=options.PATH, default="outputs/comparison.png", show_default=True, help="The plot.")
def compare(paths: tuple[Path, ...], out: Path) -> None:
    """Rank runs that were scored alike, with 95% intervals over scenes."""
    comparison = core.compare(paths)
    comparison.plot(out)

    def format_interval(mean: float, low: float, high: float) -> str:
        return f"{mean:.3f}" + (f" [{low:.3f}, {high:.3f}]" if comparison.scenes > 1 else "")

    runs, best_run = comparison.intervals.values(), next(iter(comparison.intervals))
    rows = [[metric, *(format_interval(*run[metric]) for run in runs)] for metric in comparison.intervals[best_run]]
    rows.append([f"{comparison.ranked_by} gap", "", *(format_interval(*gap) for gap in comparison.gaps.values())])
    click.echo(f"{comparison.scenes} scenes, best {comparison.ranked_by} first")
    print_table(["", *comparison.intervals], rows, numeric=True)
    click.echo(f"Plot: {out}")
