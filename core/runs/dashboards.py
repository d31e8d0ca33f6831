"""Sends metrics and images to TensorBoard and, if the run names a project, to Weights & Biases."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import closing
from io import BytesIO
from pathlib import Path
from typing import Any
from uuid import uuid4

import attrs
from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from core.config.schema import RunConfig
from core.config.structuring import unstructure
from core.errors import UserError
from core.extras import import_extra
from core.io.atomic import write_atomically

logger = logging.getLogger(__name__)


class TensorBoardWriter:
    """Appends to a new event file in `directory`. TensorBoard discards earlier events from `purge_step` on.

    It writes in the calling thread. `SummaryWriter` uses another, which prints a traceback when a write fails.
    """

    def __init__(self, directory: Path, purge_step: int | None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads event files in the order of their names.
        self._path = directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append_event(file_version="brain.Event:2")
        if purge_step is not None:
            self._append_event(step=purge_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, metrics: Mapping[str, float], images: Mapping[str, Image]) -> None:
        """Log `metrics` and `images` at `step`."""
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        for name, image in images.items():
            image.convert("RGB").save(png := BytesIO(), "PNG")
            encoded = Summary.Image(
                height=image.height, width=image.width, colorspace=3, encoded_image_string=png.getvalue()
            )
            values.append(Summary.Value(tag=name, image=encoded))
        self._append_event(step=step, summary=Summary(value=values))

    def _append_event(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class WandbWriter:
    """The Weights & Biases run of `run_directory`. Resuming and evaluating append to the same one."""

    def __init__(self, run_directory: Path, config: RunConfig) -> None:
        self._wandb, id_path = import_extra("wandb", "wandb"), run_directory / "wandb_id"
        if not id_path.exists():
            write_atomically(id_path, uuid4().hex.encode())
        try:
            self._run = self._wandb.init(
                project=config.wandb_project,
                name=run_directory.resolve().name,
                id=id_path.read_text(encoding="utf-8"),
                resume="allow",
                dir=run_directory,
                config=unstructure(config),
                reinit="create_new",
                settings=self._wandb.Settings(console="off", quiet=True),
            )
        except self._wandb.Error as error:
            raise UserError(
                f"Weights & Biases cannot log {run_directory}: {error} "
                "To log to the disk only, set WANDB_MODE=offline."
            ) from None
        # The built-in step must increase, so it would drop the steps that a resumed run logs again.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float], images: Mapping[str, Image]) -> None:
        """Log `metrics` and `images` at `step`."""
        self._run.log(
            {"step": step, **metrics, **{name: self._wandb.Image(image) for name, image in images.items()}}
        )

    def close(self) -> None:
        """Upload the remaining data."""
        self._run.finish()


class Dashboards:
    """All dashboards of the run in `run_directory`. TensorBoard discards earlier events from `purge_step` on."""

    def __init__(self, run_directory: Path, config: RunConfig, purge_step: int | None = None) -> None:
        self._wandb = WandbWriter(run_directory, config) if config.wandb_project else None
        self._writers: list[TensorBoardWriter | WandbWriter] = [self._wandb] if self._wandb else []
        self._writers.append(TensorBoardWriter(run_directory / "tensorboard", purge_step))

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log `metrics` at `step`."""
        for writer in self._writers:
            writer.write(step, metrics, {})

    def write_images(self, step: int, split: str, images: Mapping[str, Image]) -> None:
        """Log the `images` of an evaluation of `split` at `step`."""
        for writer in self._writers if images else ():
            writer.write(step, {}, {f"{split}/{name}": image for name, image in images.items()})

    def close(self) -> None:
        """Flush and close the dashboards."""
        if self._wandb:
            self._wandb.close()


def publish_images(run_directory: Path, config: RunConfig, split: str, images: Mapping[str, Image]) -> None:
    """Log the `images` of an evaluation of `split` to the dashboards of a finished run."""
    if not images:
        return
    try:
        dashboards = Dashboards(run_directory, config)
    except UserError as error:
        # The evaluation is complete, and may have run on a machine that has no account.
        logger.warning("The images are logged to TensorBoard only. %s", error)
        dashboards = Dashboards(run_directory, attrs.evolve(config, wandb_project=None))
    with closing(dashboards):
        dashboards.write_images(config.steps, split, images)
