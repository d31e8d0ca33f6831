"""Merges a preset, a YAML file and overrides into one validated config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from core.config.parsing import merge_mappings, parse_overrides, read_yaml
from core.config.presets import PRESETS, SCENE_LOSSES
from core.config.schema import PLUGIN_SECTIONS, DataConfig, RunConfig
from core.config.structuring import structure, unstructure
from core.errors import UserError, format_suggestion
from core.registry.lookup import Registry
from core.runs.directory import Run
from core.runs.location import find_bundled_run


def load_config(
    file: str | Path | None = None,
    *,
    plugin: str | None = None,
    losses: Iterable[str] | Mapping[str, Any] = (),
    overrides: Iterable[str] = (),
    registry: Registry | None = None,
    **values: Any,
) -> RunConfig:
    """Return a run's config. Later layers win: the preset, the plugins' presets, `file`, `values`, `overrides`.

    `file` is a YAML file, and `plugin` names the architecture or model. `losses` are the names of additional
    losses, or their options by name. `values` are top-level keys such as `preset` or `steps`. Each of `overrides`
    has the form "dotted.key=YAML value".
    """
    registry = registry or Registry()
    losses = losses if isinstance(losses, Mapping) else {name: {} for name in losses}
    if plugin is not None:
        is_model = registry.get(plugin, "architecture", "model").kind == "model"
        values |= {"model": plugin} if is_model else {"state_architecture": plugin, "model": None}
    values = merge_mappings(values, {"losses": losses})
    user_layer = merge_mappings(read_yaml(Path(file)) if file else {}, values, parse_overrides(overrides))

    user_layer = merge_mappings(_get_bundled_model_layer(user_layer, registry), user_layer)
    user_config = structure(user_layer, RunConfig)
    preset = user_config.preset
    trained_plugin = registry.get(user_config.plugin, "model" if user_config.model else "architecture")
    dataset_presets = _get_dataset_presets(user_config.data, registry)
    if preset not in (known_presets := {*PRESETS, *trained_plugin.presets} - {"*"}):
        raise UserError(f"There is no preset '{preset}'. {format_suggestion(preset, known_presets)}")
    preset_layer = merge_mappings(
        {} if user_config.model else SCENE_LOSSES,
        PRESETS.get(preset, {}),
        dataset_presets.get("*", {}),
        dataset_presets.get(preset, {}),
        trained_plugin.presets.get("*", {}),
        trained_plugin.presets.get(preset, {}),
    )
    config = structure(merge_mappings(preset_layer, user_layer), RunConfig)

    # Defaults are stored explicitly, so that a run is unaffected when a later release changes them.
    expanded: dict[str, Any] = {"options": unstructure(structure(config.options, trained_plugin.Config, "options"))}
    for section, kind in PLUGIN_SECTIONS.items():
        # A misspelled name is an error even if that plugin is disabled.
        for name in getattr(config, section).keys() - preset_layer.get(section, {}).keys():
            registry.get(name, kind)
        expanded[section] = getattr(config, section) | {
            name: unstructure(structure(options, registry.get(name, kind).Config, f"{section}.{name}"))
            for name, options in config.enabled(section).items()
        }
    return attrs.evolve(config, **expanded)


def _get_bundled_model_layer(user_layer: Mapping[str, Any], registry: Registry) -> dict[str, Any]:
    """Return the plugin and options of the bundled `start_from` run, unless `user_layer` names another plugin."""
    start_from = user_layer.get("start_from")
    if not (isinstance(start_from, str) and find_bundled_run(start_from, registry)):
        return {}
    parent = Run(start_from, registry=registry).config
    if (user_layer.get("model") or user_layer.get("state_architecture", parent.plugin)) != parent.plugin:
        return {}
    return {"state_architecture": parent.state_architecture, "model": parent.model, "options": parent.options}


def _get_dataset_presets(data: DataConfig, registry: Registry) -> Mapping[str, Mapping[str, Any]]:
    """Return no presets for a path that no data set recognizes, which `build_dataset` reports."""
    path = Path(data.path).expanduser().resolve() if data.path else None
    detected_plugin = registry.find_dataset(path) if path and path.exists() and not data.name else None
    plugin = registry.get(data.name, "dataset") if data.name else detected_plugin
    return plugin.presets if plugin else {}
