"""Every name, flag and config key in the README, docs and examples of release 0.1.0 still works.

Entries are only ever added to these tables.
"""

import inspect
import re
import tomllib
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

import attrs
import pytest
import torch
from click.testing import CliRunner

import core
from core.cli import main

# Documented calls: the number of positional arguments, then the keywords. An unbound method counts `self`.
CALLS = {
    "core:Cameras": (4,),
    "core:Cameras.select": (2,),
    "core:Cameras.to": (2,),
    "core:Cameras.validate": (1,),
    "core:ContextTransform.__call__": (4,),
    "core:Architecture": (1,),
    "core:Architecture.forward": (3,),
    "core:DenseState": (3,),
    "core:DenseState.from_evidence": (2,),
    "core:LatentLayout": (0,),
    "core:LatentLayout.cameras": (4, "horizontal_degrees"),
    "core:Loss.forward": (2,),
    "core:LossOutput": (1, "metrics", "weight_map", "shared"),
    "core:Model.forward": (3,),
    "core:Objective": (1,),
    "core:Record.rendered": (2,),
    "core:Run": (1,),
    "core:Run.load_model": (1,),
    "core:Views": (2,),
    "core:Volume.localize": (2,),
    "core:Volume.voxel_centres": (1,),
    "core:flow_record": (1, "clean", "noise", "sigma", "layout", "context", "cameras", "context_cameras"),
    "core:frame_cameras": (2,),
    "core:load_scene_model": (1,),
    "core:load_views": (1, "size"),
    "core:masked_mean": (2,),
    "core:open_capture": (1,),
    "core:project": (2,),
    "core:reference_operations": (0,),
    "core:render": (3,),
    "core:reprojection_confidence": (1,),
    "core:rt_to_poses": (1, "axes", "units_per_metre"),
    "core:sample_images": (2,),
    "core:save_state": (2,),
    "core:unproject": (2,),
    "core.randomness:generator": (3,),
    "contracts:parametrize_with_checks": (1,),
    "plugins.losses.anchor_consistency:AnchorConsistency": (0,),
    "plugins.losses.denoising:DenoisingLoss": (0,),
    "plugins.losses.reprojection_weight:ReprojectionWeight": (0,),
    "plugins.losses.retrieval_uncertainty:RetrievalUncertainty": (1,),
    "plugins.losses.retrieval_uncertainty:UncertaintyConfig": (0, "channels"),
    "plugins.losses.reweight_hard:ReweightHard": (0,),
    "plugins.video_memory.sampling:roll_out": (3, "chunk", "context_frames"),
    # The docs name these without a call. Their required arguments are part of the name's meaning.
    "core:audit": (1,),
    "core:check_data": (1,),
    "core:compare": (1,),
    "core:encode": (3,),
    "core:evaluate": (1,),
    "core:export_ply": (2,),
    "core:extract_surface": (1,),
    "core:fit_depth_scale": (3,),
    "core:freeze": (1,),
    "core:frustum_overlap": (2,),
    "core:grid_slots": (3, "grid"),
    "core:load_config": (0,),
    "core:load_record": (2,),
    "core:lpips_distance": (2,),
    "core:pool_depth": (2,),
    "core:poses_to_rt": (1,),
    "core:read_overlap_labels": (2,),
    "core:read_unreal_rt": (1,),
    "core:Registry": (0,),
    "core:relative_rt": (2,),
    "core:render_to_folder": (3,),
    "core:resume": (1,),
    "core:save_record": (2,),
    "core:score_images": (3,),
    "core:train": (1,),
    "core:write_capture": (2,),
    "core:write_flythrough": (2,),
    "core:write_overlap_labels": (2,),
    "contracts:check_plugins": (0,),
    "contracts:run_gates": (1,),
    "plugins.datasets.hypersim.boundary:declare_boundary": (2,),
    "plugins.datasets.hypersim.download:download_hypersim": (1,),
    "plugins.video_memory.ablation.running:ablate": (2,),
}

# Documented methods, class attributes and fields.
MEMBERS = {
    "core:Architecture": "stores_uncertainty presets expected_failures",
    "core:AttentionRecord": "weights slots",
    "core:Cameras": "count height width",
    "core:Capture": "frames convention",
    "core:CaptureReader": "recognises read write_example write_altered is_fallback has_one_lens",
    "core:ContextSampler": "choose",
    "core:Dataset": """sizes window recognises write_example window_with_altered_targets sequence
        window_with_context presets prepare skipped notes sample_captures unseen_split settings target_numbers
        sealed_splits unseal reporting_splits run_name is_fallback has_one_lens""",
    "core:DenseState": "evidence",
    "core:FeatureRecord": "target context",
    "core:Frame": "read_rgb read_labels",
    "core:GeometryRecord": "depth context_depth trusted dynamic typical_depth",
    "core:LatentLayout": "pose_frames",
    "core:Loss": "Config needs provides trains",
    "core:LossConfig": "weight",
    "core:LossOutput": "terms metrics weight_map shared",
    "core:Model": "evaluate clipping_groups",
    "core:Record": """prediction target mask scene shared flow context cameras context_cameras context_mask
        geometry features attention model_log_error""",
    "core:Rendering": "rgb depth normal point opacity confidence provenance uncertainty",
    "core:Reprojection": "pooled confidence coverage level",
    "core:ReprojectionConfig": "level top_frames",
    "core:SceneModel": "encode",
    "core:SceneState": "evidence",
    "core:StateEvidence": """confidence unknown_probability gate provenance base_color base_density_logits
        density_residual color_logit_residual""",
    "core:SurfelEvidence": """base_position base_distance base_radius confidence provenance base_color
        distance_residual radius_residual gate density_residual color_logit_residual""",
    "core:SurfelState": "evidence",
    "core:Views": "images cameras",
    "core:Volume": "shape",
    "core.extension.video:VideoDataset": "sizes clip",
}

RUN_FLAGS = "--plugin --preset --config --data --metric --loss --steps --start-from --set --plugin-file"
COMMANDS = {
    "train": f"{RUN_FLAGS} --out --resume --skip-gates",
    "gates": f"{RUN_FLAGS} --only --overfit-steps --validation-steps",
    "eval": "--data --split --set --lpips --windows --plugin-file",
    "score": "--data --out --lpips --set",
    "freeze": "",
    "data check": "--out --scenes --metric",
    "data download hypersim": """--split --scene --all-trajectories --encoding --dry-run --keep-free --workers
        --attempts --timeout --scenes-url --tables-url --tables-only""",
    "data boundary": "--diagnostic --expect --none-evaluated",
    "ablate": "--steps",
    "compare": "--out",
    "audit": "--data --windows --out",
    "encode": "--out --views --metric",
    "render": "--out --cameras --only",
    "export": "--out --whole --points --min-confidence",
    "view": "",
    "plugins": "",
    "check": "--plugin-file",
}

PRESETS = {
    "legacy": "smoke quick main",
    "evidence_residual": "smoke quick main",
    "evidence_fine": "smoke quick standard main",
    "video_memory": "smoke quick main",
}

LOSSES = """color depth context_depth normal opacity residual_penalty denoising retrieval_uncertainty
    reweight_precision reweight_hard anchor_consistency contrastive_readout readout_attention reprojection_weight
    reprojection_confidence"""

# Arguments of `--set`, by the plugin that they apply to.
OVERRIDES = {
    "legacy": f"""preset=quick state_architecture=legacy steps=5000 accumulation=2 batch_size=2 start_from=run
        checkpoint_rule=last checkpoint_rule=best_abs_rel checkpoint_rule=best_psnr seed=1 device=auto
        precision=auto workers=2 wandb_project=name log_every=1 checkpoint_every=1 validate_every=1
        monitor_windows=1 validation_windows=1
        optimizer.algorithm=muon optimizer.algorithm=adamw optimizer.learning_rate=1e-3 optimizer.warmup=0.1
        optimizer.decay=0.1 volume.shape=[8,8,8] volume.voxel_size=0.5 volume.placement=sweep_box
        data.name=rooms data.path=capture data.metric=true data.context_views=3 data.target_views=1
        data.image_size=[32,48] data.train_target_size=[16,24] data.context_depth=true data.lifelike=true
        data.lpips=true losses.normal=false {" ".join(f"losses.{name}.weight=0.5" for name in LOSSES.split())}
        losses.color.logarithmic=true losses.context_depth.shape=4 losses.retrieval_uncertainty.source=model
        losses.retrieval_uncertainty.error=prediction losses.retrieval_uncertainty.error=depth
        losses.retrieval_uncertainty.channels=16 losses.reprojection_confidence.channels=16
        losses.contrastive_readout.features=32 sampler.curriculum.select=overlap sampler.curriculum.last_gap=80
        transforms.context_dropout.frames=0.2 transforms.context_dropout.tokens=0.1
        transforms.context_dropout.from_frames=3 transforms.context_noise.deviation=0.02""",
    "evidence_residual": "options.evidence.confidence=per_voxel options.gate_floor=0.5",
    "evidence_fine": "options.planes=32 options.surfels=65536 options.image_pixels=4096 options.rounds=2",
    "video_memory": """options.transformer=name options.vae=name options.layers=2 options.heads=2
        options.head_width=8 options.downscale=2 options.pack_frames=false options.layout=prefix
        options.layout=suffix options.positions=rays options.positions=grid options.typical_depth=2
        options.memory_grid=[3,4] options.feature_block=0 options.shift=3 options.no_context_share=0.2
        options.gradient_checkpointing=true options.sampling_steps=2 options.tail=2 options.probe_sigma=0.5""",
}

# The keys of `data.options`, by data set.
DATASET_OPTIONS = {
    "rooms": "train_rooms held_out_rooms seed unscaled_share pose_noise",
    "room_returns": "",
    "captures": "spacing hold_out_every",
    "hypersim": "stride spacing trajectories context encoding skip_known_faults cache",
    "realestate": "min_gap max_gap windows_per_clip validation_clips index any_frame_size",
    "video_segments": "horizontal_degrees units_per_metre angles stride cached_latents hold_out_every",
}

# Each hook, the base class of its plugins, and the methods that they must implement.
HOOKS = [
    ("architectures", "core:Architecture", "forward"),
    ("models", "core:Model", "forward evaluate"),
    ("losses", "core:Loss", "forward"),
    ("datasets", "core:Dataset", "sizes window"),
    ("datasets", "core.extension.video:VideoDataset", "sizes clip"),
    ("readers", "core:CaptureReader", "recognises read"),
    ("samplers", "core:ContextSampler", "choose"),
    ("transforms", "core:ContextTransform", "__call__"),
]
PLUGIN_SOURCE = """
from pkgutil import resolve_name
import click, core

methods = dict.fromkeys({methods!r}.split(), lambda *arguments: None)
plugin = type("Example", (resolve_name({base!r}),), {{"name": "example_plugin", **methods}})

@core.hookimpl
def scene_state_{hook}():
    return [plugin]

@core.hookimpl
def scene_state_commands():
    return [click.Command("example")]
"""


def invoke_cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), env={"COLUMNS": "300"}, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def registry():
    return core.Registry()


@pytest.mark.parametrize("name", CALLS)
def test_documented_call_is_accepted(name):
    positional_count, *keywords = CALLS[name]
    inspect.signature(resolve_name(name)).bind(*[None] * positional_count, **dict.fromkeys(keywords))


@pytest.mark.parametrize("name", MEMBERS)
def test_documented_members_exist(name):
    cls = resolve_name(name)
    fields = attrs.fields_dict(cls) if attrs.has(cls) else ()
    assert set(MEMBERS[name].split()) <= {*dir(cls), *fields}


def test_projection_has_documented_fields():
    cameras = core.Cameras(torch.eye(4)[None, None], torch.eye(3)[None, None], 2, 4)
    projection = core.project(cameras, torch.tensor([[[1.0, 1.0, 1.0], [1.0, 1.0, -1.0]]]))
    assert projection.place[0, 0, 0].tolist() == [0.25, 0.5]
    assert projection.visible.tolist() == [[[True, False]]]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_documented_flags(command):
    flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)", invoke_cli(*command.split(), "--help"), re.MULTILINE)
    assert set(COMMANDS[command].split()) <= set(flags)


@pytest.mark.parametrize("plugin", PRESETS)
def test_documented_presets_load(plugin, registry):
    for preset in PRESETS[plugin].split():
        assert core.load_config(plugin=plugin, preset=preset, registry=registry).preset == preset


@pytest.mark.parametrize("plugin", OVERRIDES)
def test_documented_config_keys_are_accepted(plugin, registry):
    for override in OVERRIDES[plugin].split():
        core.load_config(plugin=plugin, overrides=[override], registry=registry)
    with pytest.raises(core.UserError, match="unknown_key"):
        core.load_config(plugin=plugin, overrides=["options.unknown_key=1"], registry=registry)


def test_config_without_architecture_means_legacy(registry):
    assert core.load_config(registry=registry).state_architecture == "legacy"


@pytest.mark.parametrize("dataset", DATASET_OPTIONS)
def test_dataset_has_documented_options(dataset, registry):
    assert set(DATASET_OPTIONS[dataset].split()) <= set(attrs.fields_dict(registry.get(dataset, "dataset").Config))


@pytest.mark.parametrize(("hook", "base", "methods"), HOOKS)
def test_plugin_with_only_documented_methods_registers(hook, base, methods, tmp_path, monkeypatch):
    plugin_file = tmp_path / "example.py"
    plugin_file.write_text(PLUGIN_SOURCE.format(hook=hook, base=base, methods=methods))
    monkeypatch.setenv("SCENE_STATE_PLUGIN_FILES", str(plugin_file))
    assert "example_plugin" in invoke_cli("plugins")


def test_documented_extras_and_make_targets_exist():
    root = Path(__file__).parents[2]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"view", "video", "lpips", "wandb", "cuda", "dev"} <= extras.keys()
    targets = re.findall(r"^([\w-]+):", (root / "Makefile").read_text(), re.MULTILINE)
    assert {"train", "test", "test-all", "bench", "gpu-check"} <= set(targets)


def test_built_in_plugins_use_documented_entry_point_group():
    assert set(PRESETS) <= entry_points(group="scene_state").names
