"""Builds the model, data set and other plugins that a config names."""

from pathlib import Path
from typing import Any

import attrs
import torch

from core.config.schema import PLUGIN_SECTIONS, DataConfig, RunConfig
from core.config.structuring import structure, unstructure
from core.errors import UserError
from core.extension.dataset import Dataset
from core.extension.model import Model
from core.models.scene_model import SceneModel
from core.randomness import fork_seeded_rng
from core.registry.lookup import Registry
from core.scoring.perceptual import load_lpips_weights

DEFAULT_DATASET = "rooms"


def build_model(config: RunConfig, registry: Registry) -> Model:
    """Return the model of `config`, with the initial weights of its seed."""
    plugin = registry.get(config.plugin, "model" if config.model else "architecture")
    with fork_seeded_rng(config.seed, 0, "model"):
        module = plugin(structure(config.options, plugin.Config, "options"))
    return module if isinstance(module, Model) else SceneModel(module, config.volume)


def build_section(config: RunConfig, section: str, registry: Registry) -> list[Any]:
    """Return the plugins of `section`, a key of `PLUGIN_SECTIONS`. Each is seeded independently of the others."""
    instances = []
    for name, options in config.enabled(section).items():
        plugin = registry.get(name, PLUGIN_SECTIONS[section])
        with fork_seeded_rng(config.seed, 0, f"{plugin.kind}/{name}"):
            instances.append(plugin(structure(options, plugin.Config, f"{section}.{name}")))
    return instances


def build_dataset(data: DataConfig, registry: Registry) -> Dataset:
    """Return the data set of `data`. Its `data` attribute has the resolved name, absolute path and all options."""
    path = Path(data.path).expanduser().resolve() if data.path else None
    if path and not path.exists():
        raise UserError(f"The data path {path} does not exist.")
    plugin = (
        registry.find_dataset(path)
        if path and not data.name
        else registry.get(data.name or DEFAULT_DATASET, "dataset")
    )
    if plugin is None:
        raise UserError(
            f"No data set plugin recognises {path}. Expected a capture, a directory of captures, "
            "Hypersim, RealEstate10K or ACID."
        )
    if path and not plugin.recognises(path, registry):
        raise UserError(f"The '{plugin.name}' data set cannot read {path}. Set data.name=null to detect the kind.")
    if data.lpips:
        # Missing weights must be reported before training, not at the first validation.
        load_lpips_weights(torch.device("cpu"))
    options = structure(data.options, plugin.Config, "data.options")
    data = attrs.evolve(data, name=plugin.name, path=str(path) if path else None, options=unstructure(options))
    dataset: Dataset = plugin(data, options, registry)
    return dataset
