"""Third-party plugins and their errors, through real entry points."""

import inspect
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import core
from core.cli.root import load_all_commands
from core.runs.logs import read_log
from tests.helpers import correct_plugins
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import ROOT

EXAMPLE = ROOT / "examples/edge_loss/edge_loss.py"
SOURCE = EXAMPLE.read_text()


def declare(statement):
    """Return the example's source with `statement` in the body of its loss class."""
    return SOURCE.replace("    Config = EdgeConfig", f"    Config = EdgeConfig\n    {statement}")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that installs `source` as a distribution, and returns its metadata directory."""

    def install_source(source, entry="edge", distribution="acme"):
        site, module = tmp_path / distribution, f"{distribution}_{abs(hash(tmp_path))}"
        (metadata := site / f"{distribution}-1.2.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
        (metadata / "entry_points.txt").write_text(f"[scene_state]\n{entry} = {module}\n")
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        return metadata

    return install_source


def get_train_arguments(*arguments):
    return ("train", "--preset", "smoke", "--steps", 2, "--set", "validation_windows=1", *arguments)


def test_a_single_file_needs_no_packaging(tmp_path):
    assert "edge" in assert_cli_succeeds("plugins", "--plugin-file", EXAMPLE)
    assert "failed" not in assert_cli_succeeds("check", "edge", "--plugin-file", EXAMPLE).splitlines()[-1]
    assert_cli_succeeds(
        *get_train_arguments(
            "--plugin-file", EXAMPLE, "--loss", "edge", "--set", "losses.edge.distance=2", "--out", tmp_path
        )
    )
    assert read_log(tmp_path)[-1]["loss/edge/x"] > 0
    # A run names its file but never executes it implicitly.
    assert "--plugin-file" in assert_cli_fails("train", "--resume", tmp_path)


def test_a_failed_check_gives_the_rule_the_value_and_the_fix(tmp_path):
    (tmp_path / "edge.py").write_text(
        SOURCE.replace("record.prediction.float()", "record.prediction.detach().float()")
    )
    output = assert_cli_fails("check", "edge", "--plugin-file", tmp_path / "edge.py")
    assert all(text in output for text in ("edge, gradient_routes", "Rule:", "reaches []", "Fix:"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (SOURCE.replace("def scene_state_losses", "def scene_state_loses"), "nearest is 'scene_state_losses'"),
        (SOURCE.replace("@core.hookimpl", ""), "lacks the @hookimpl"),
        (SOURCE.replace("scene_state_losses()", "scene_state_losses(config)"), "config"),
        ("raise ValueError('half written')", "ValueError: half written"),
        ("def broken(:", "SyntaxError"),
        ("import absent_extra", "needs the module 'absent_extra'"),
        (SOURCE.replace("return [EdgeLoss]", "return [EdgeLoss()]"), "not a subclass of Loss"),
        (SOURCE.replace("def forward", "def froward"), "does not implement forward"),
        (declare('needs = ("depth")'), "`needs` must be a collection of names, such as {'depth'}, got 'depth'"),
        (declare('trains = ["heads"]'), "`trains` must be a subset of ['head', 'model']"),
        (declare('expected_failures = ["loads"]'), "`expected_failures` must map names to reasons"),
        (declare('presets = {"smoke": 3}'), "`presets` must map names to config overrides"),
        (SOURCE.replace("return [EdgeLoss]", "return EdgeLoss"), "scene_state_losses must return a list"),
    ],
    ids=[
        "misspelt hook",
        "no decorator",
        "bad signature",
        "import error",
        "syntax",
        "missing extra",
        "instance",
        "abstract",
        "string for a set",
        "unknown gradient destination",
        "list for a mapping",
        "bad preset",
        "no list",
    ],
)
def test_an_error_is_named_and_stops_only_its_own_plugin(install, source, cause):
    install(source)
    for output in (
        assert_cli_succeeds("plugins"),
        assert_cli_fails(*get_train_arguments("--loss", "edge")),
        assert_cli_fails("check", "edge"),
    ):
        assert "'edge' from acme 1.2" in output
        assert cause in output
    assert core.load_config(preset="smoke").losses
    assert core.Registry().named("transforms")


def test_a_name_conflict_stops_only_the_conflicting_plugins(install, tmp_path):
    install(SOURCE)
    install(SOURCE, distribution="zenith")
    for output in (assert_cli_succeeds("plugins"), assert_cli_fails(*get_train_arguments("--loss", "edge"))):
        assert all(text in output for text in ("name 'edge'", "acme 1.2", "zenith 1.2"))
    assert_cli_succeeds(*get_train_arguments("--out", tmp_path / "run"))


def test_a_run_names_the_distribution_of_an_uninstalled_plugin(install, tmp_path, capture):
    architecture = "import core\nfrom torch import nn\nfrom core import DenseState\n" + inspect.getsource(
        correct_plugins.CorrectArchitecture
    )
    architecture += "@core.hookimpl\ndef scene_state_architectures():\n    return [CorrectArchitecture]\n"
    loss_metadata, architecture_metadata = install(SOURCE), install(architecture, "correct", "zenith")
    assert_cli_succeeds(
        *get_train_arguments("--plugin", "correct", "--loss", "edge", "--out", run := tmp_path / "run")
    )

    (loss_metadata / "entry_points.txt").unlink()
    assert "loss 'edge' from acme 1.2" in assert_cli_fails("train", "--resume", run)
    assert_cli_succeeds("encode", run, capture, "--out", tmp_path / "state.safetensors")
    (architecture_metadata / "entry_points.txt").unlink()
    assert "architecture 'correct' from zenith 1.2" in assert_cli_fails("eval", run)
    assert_cli_succeeds(
        "render",
        tmp_path / "state.safetensors",
        "--cameras",
        capture / "transforms.json",
        "--out",
        tmp_path / "views",
    )


def test_a_model_that_is_no_architecture_trains_with_a_loss_that_has_a_head(install, tmp_path, capture):
    install(
        "import core\nfrom tests.helpers.correct_plugins import CorrectHead, CorrectModel\n"
        "@core.hookimpl\ndef scene_state_models():\n    return [CorrectModel]\n"
        "@core.hookimpl\ndef scene_state_losses():\n    return [CorrectHead]\n"
    )
    assert "needs depth" in assert_cli_fails(*get_train_arguments("--plugin", "correct_model", "--loss", "depth"))
    assert "gain" in assert_cli_succeeds(
        *get_train_arguments(
            "--plugin", "correct_model", "--loss", "color", "--loss", "correct", "--out", tmp_path / "run"
        )
    )
    weights = load_file(tmp_path / "run/model.safetensors")
    assert weights["losses.correct_loss.head.weight"].any()
    assert weights["model.gain"] != 1
    assert "builds no 3D state" in assert_cli_fails(
        "encode", tmp_path / "run", capture, "--out", tmp_path / "state.safetensors"
    )


def test_help_lists_all_commands_without_importing_torch():
    code = "import sys, core.cli; core.cli.main(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "check" in output
    assert output.endswith("False\n")


def test_a_plugin_adds_to_a_group_but_cannot_replace_what_is_in_it(install):
    source = "from click import *\nimport core\n@core.hookimpl\ndef scene_state_commands():\n    return "
    install(source + "[Group('data', [Group('download', [Command('moon')]), Command('check')])]", "acme_commands")
    load_all_commands.cache_clear()
    output = assert_cli_succeeds("data", "download", "--help")
    load_all_commands.cache_clear()
    assert all(
        text in output for text in ("moon", "hypersim", "'data check' of 'acme_commands' from acme 1.2 is already")
    )


def test_a_plugin_adds_a_command_but_cannot_replace_one(install):
    source = "import click, core\n@core.hookimpl\ndef scene_state_commands():\n"
    install(source + "    return [click.Command('greet'), click.Command('train')]", "acme_commands")
    load_all_commands.cache_clear()
    output = assert_cli_succeeds("--help")
    load_all_commands.cache_clear()
    assert "greet" in output
    assert "'train' of 'acme_commands' from acme 1.2 is already that of scene-state" in output


@pytest.mark.parametrize("needs", ['("depth",)', '["depth"]', '{"depth": 1}.keys()'])
def test_needs_may_be_any_collection(install, needs):
    install(declare(f"needs = {needs}"))
    assert core.Registry().get("edge", "loss").needs == frozenset({"depth"})


def test_a_loss_with_a_tuple_of_needs_passes_its_contracts_and_trains(install, tmp_path):
    install(declare('needs, provides, trains = ("depth",), [], ["model"]'))
    assert "failed" not in assert_cli_succeeds("check", "edge").splitlines()[-1]
    assert_cli_succeeds(*get_train_arguments("--loss", "edge", "--out", tmp_path / "run"))


def test_needs_that_are_set_on_an_instance_are_converted_or_refused():
    loss = core.Registry().get("color", "loss")()
    loss.needs = ["depth"]
    assert loss.needs == frozenset({"depth"})
    with pytest.raises(core.PluginError, match="`needs` must be a collection"):
        loss.needs = "depth"


def test_an_objective_refuses_two_losses_with_one_name():
    color_loss = core.Registry().get("color", "loss")
    first, second = color_loss(), color_loss(color_loss.Config(weight=2))
    with pytest.raises(core.UserError, match="Two losses are named 'color'"):
        core.Objective([first, second])
    second.name = "second_color"
    shape = (1, 1, 3, 2, 2)
    record = core.Record(
        prediction=torch.ones(shape), target=torch.zeros(shape), mask=torch.ones(shape)[:, :, 0] > 0
    )
    assert core.Objective([first, second])(record)[0] == first.config.weight + 2


def test_a_third_party_plugin_conflicts_with_any_built_in_one(install):
    names = [entry.plugin.name for entry in core.Registry().list_entries("loss")]
    install(SOURCE.replace("[EdgeLoss]\n", f"[type(name, (EdgeLoss,), dict(name=name)) for name in {names}]\n"))
    for name in names:
        with pytest.raises(core.PluginError, match=rf"name '{name}' is registered by .*'edge' from acme 1\.2"):
            core.Registry().get(name, "loss")


def test_two_representations_cannot_share_a_class_name(install):
    install(
        "import core\nclass DenseState(core.DenseState):\n    name = 'denser'\n"
        "@core.hookimpl\ndef scene_state_states():\n    return [DenseState]\n"
    )
    assert "class name 'DenseState' is registered by" in assert_cli_succeeds("plugins")
    with pytest.raises(core.PluginError, match=r"class name 'DenseState'.*acme 1\.2"):
        core.Registry().find_record_type("DenseState")
    assert core.Registry().find_record_type("SurfelState") is core.SurfelState


def test_lazy_lookups_agree_with_a_fully_loaded_registry():
    loaded = core.Registry()
    assert not loaded.list_errors()
    assert core.Registry().list_bundled_runs().keys() == loaded.list_bundled_runs().keys()
    for kind in {entry.plugin.kind for entry in loaded.entries}:
        plugins = [entry.plugin for entry in loaded.entries if entry.plugin.kind == kind]
        assert [entry.plugin for entry in core.Registry().list_entries(kind)] == plugins
        registry = core.Registry()
        assert [registry.get(plugin.name, kind) for plugin in plugins] == plugins


def test_a_lookup_imports_no_other_built_in_plugin():
    code = "import sys, core; core.Registry().get('color', 'loss'); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {name for name in modules if name.startswith("plugins.")} == {"plugins.losses", "plugins.losses.color"}
