"""A run directory: its config, weights and results."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from core.config.parsing import read_yaml, to_yaml
from core.config.schema import PLUGIN_SECTIONS, RunConfig
from core.config.structuring import structure
from core.devices import resolve_device
from core.errors import PluginError, UserError
from core.extension.dataset import SplitFrames
from core.extension.model import Model
from core.io.atomic import remove_temporary_files, write_atomically
from core.io.locking import hold_lock
from core.io.tensor_files import read_header
from core.io.versioned import read_versioned_json, write_versioned_json
from core.models.scene_model import SceneModel
from core.registry.lookup import Entry, Registry
from core.runs import location
from core.runs.calibration import CALIBRATION_KEY, infer_calibration
from core.runs.factories import build_model
from core.runs.weights import load_weights


class Run:
    """An existing run. `path` is its directory, or the name of a run that a plugin in `registry` bundles."""

    def __init__(self, path: str | Path, *, registry: Registry | None = None) -> None:
        self._registry = registry
        bundled_path = location.find_bundled_run(path, registry)
        self.path = bundled_path or Path(path)
        # How messages and reports refer to the run.
        self.name = str(path)
        self.weights = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.previous_checkpoint = self.path / "checkpoint.previous.safetensors"
        self.best = self.path / "best.safetensors"
        if not (self.path / location.MANIFEST_NAME).is_file():
            bundled_names = ", ".join((registry or Registry()).list_bundled_runs())
            raise UserError(
                f"{self.path} is not a run: it has no {location.MANIFEST_NAME}. Give a directory that `core train` "
                f"created{f', or the name of a bundled run ({bundled_names})' if bundled_names else ''}."
            )
        self.manifest = read_versioned_json(self.path / location.MANIFEST_NAME)
        self.config = structure(read_yaml(self.path / location.CONFIG_NAME), RunConfig)

    @classmethod
    def create(
        cls,
        path: str | Path | None,
        config: RunConfig,
        registry: Registry,
        *,
        splits: SplitFrames | None = None,
        **notes: Any,
    ) -> Self:
        """Create a run in the new or empty directory `path`, by default a new one under `outputs`.

        `splits` are the frames of its training and validation data. `notes` are stored in run.json.
        """
        manifest = {
            "versions": {"scene-state": version("scene-state"), "torch": torch.__version__},
            "plugins": {key: entry.source.origin for key, entry in get_plugin_entries(config, registry).items()},
            **{name: note for name, note in notes.items() if note},
        }

        def write_files(directory: Path) -> None:
            write_versioned_json(directory / location.PENDING_MANIFEST_NAME, manifest)
            write_atomically(directory / location.CONFIG_NAME, to_yaml(config).encode())
            if splits:
                write_versioned_json(directory / location.SPLITS_NAME, {"splits": splits})

        if path:
            location.create_run_directory(Path(path), write_files)
        else:
            prefix = registry.get(str(config.data.name), "dataset").run_name(config.plugin)
            name = f"{prefix}_{config.preset}_{datetime.now():%Y%m%d_%H%M%S}"
            path = location.create_default_run_directory(name, write_files)
        return cls(path, registry=registry)

    @cached_property
    def output_directory(self) -> Path:
        """The directory of the run's results: `path`, or a directory under `outputs` if the run is bundled."""
        for name, entries in (self._registry or Registry()).list_bundled_runs().items():
            if any(Path(entry.plugin.bundled_runs[name]).resolve() == self.path.resolve() for entry in entries):
                return location.get_bundled_output_directory(name)
        return self.path

    @cached_property
    def has_calibrated_uncertainty(self) -> bool:
        """True if the finished run trained its expected depth error against depth labels."""
        self.require_finished()
        recorded = read_header(self.weights, "weights").get(CALIBRATION_KEY)
        return infer_calibration(self.path, self.config) if recorded is None else bool(recorded)

    def read_splits(self) -> SplitFrames:
        """Return the frames that the run trained and validated on, or no splits if its data set describes none."""
        path = self.path / location.SPLITS_NAME
        return read_versioned_json(path)["splits"] if path.exists() else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock that prevents a second process from training the run."""
        busy_message = f"Another process is training {self.path}. Wait for it, or stop it first."
        with hold_lock(self.path / location.LOCK_NAME, busy_message):
            remove_temporary_files(self.path)
            yield

    def create_numbered_directory(self, name: str) -> Path:
        """Create and return the next of `name/001`, `name/002` and so on in `output_directory`."""
        return location.create_numbered_directory(self.output_directory / name)

    def require_plugins(self, registry: Registry, *kinds: str) -> None:
        """Raise `PluginError`, naming its distribution, if `registry` lacks one of the run's plugins of `kinds`."""
        for key, origin in self.manifest["plugins"].items():
            kind, name = key.split(":")
            try:
                if kind in kinds:
                    registry.get(name, kind)
            except PluginError as error:
                fix = "Pass it with --plugin-file." if origin.endswith(".py") else "Install it again."
                raise PluginError(f"{self.name} uses the {kind} '{name}' from {origin}. {fix} {error}") from None

    def require_finished(self) -> None:
        """Raise `UserError` if the run has no final weights."""
        if not self.weights.exists():
            raise UserError(f"{self.path} has not finished. Continue it with `core train --resume {self.path}`.")

    def load_model(self, *, device: str = "auto", registry: Registry | None = None) -> Model:
        """Return the trained model on `device`, in evaluation mode and without gradients."""
        registry = registry or self._registry or Registry()
        self.require_plugins(registry, "architecture", "model")
        model = build_model(self.config, registry)
        self.load_weights_into(model)
        if isinstance(model, SceneModel):
            model.has_calibrated_uncertainty = self.has_calibrated_uncertainty
        return model.to(resolve_device(device)).eval().requires_grad_(False)

    def load_weights_into(self, model: Model) -> None:
        """Load the run's final weights into `model`, whose parameters must have the same names and shapes."""
        self.require_finished()
        load_weights(model, self.weights, prefix="model.")


def get_plugin_entries(config: RunConfig, registry: Registry) -> dict[str, Entry]:
    """Return the registry entry of each plugin that `config` names, by "kind:name"."""
    plugins = [
        ("model" if config.model else "architecture", config.plugin),
        ("dataset", str(config.data.name)),
        *((kind, name) for section, kind in PLUGIN_SECTIONS.items() for name in config.enabled(section)),
    ]
    return {f"{kind}:{name}": registry.entry(name, kind) for kind, name in plugins}
