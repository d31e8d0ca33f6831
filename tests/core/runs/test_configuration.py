import pytest

from core import UserError, load_config
from core.config.parsing import to_yaml


def load_config_from_text(tmp_path, text, encoding="utf-8", **arguments):
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "config.yaml", **arguments)


@pytest.mark.parametrize("text", ["", "steps: 5", "data:\nlosses:\noptions:"])
def test_a_config_without_an_architecture_means_legacy(tmp_path, text):
    config = load_config_from_text(tmp_path, text)
    assert (config.state_architecture, config.preset) == ("legacy", "quick")
    assert list(config.losses) == ["color", "depth", "normal", "opacity"]


def test_main_is_the_specified_run():
    config = load_config(plugin="evidence_residual", preset="main")
    assert (config.steps, config.accumulation) == (150_000, 2)
    assert (config.volume.shape, config.volume.voxel_size) == ((48, 32, 48), 0.25)
    assert (config.data.context_views, config.data.target_views) == (4, 2)
    assert [config.options[key] for key in ("image_channels", "state_channels", "blocks", "residual_bound")] == [
        48,
        48,
        4,
        4,
    ]


@pytest.mark.parametrize("preset", ["smoke", "quick", "main"])
def test_every_evidence_preset_has_the_penalty(preset):
    assert load_config(plugin="evidence_residual", preset=preset).losses["residual_penalty"]["weight"] > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_later_layers_win(tmp_path, encoding):
    text = "preset: smoke\r\nseed: 1\r\nsteps: 1e3\r\noptimizer:\r\n  learning_rate: 1e-4\r\n"
    text += "losses:\r\n  normal: false\r\n  depth:\r\n"
    config = load_config_from_text(
        tmp_path, text, encoding, seed=2, losses=["residual_penalty"], overrides=["losses.color.weight=3"]
    )
    assert (config.seed, config.steps, config.optimizer.learning_rate, config.volume.shape) == (
        2,
        1000,
        1e-4,
        (12, 8, 12),
    )
    assert (config.losses["normal"], config.losses["color"], config.losses["depth"]) == (
        False,
        {"weight": 3, "logarithmic": False},
        {"weight": 1},
    )
    assert "residual_penalty" in config.losses


def test_a_written_config_reads_back_the_same(tmp_path):
    config = load_config(
        plugin="evidence_residual", overrides=["losses.normal=false", "data.train_target_size=null"]
    )
    assert load_config_from_text(tmp_path, to_yaml(config)) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "'stpes'. The nearest is 'steps'"),
        ("optimizer.learning_rat=1", "'optimizer.learning_rat'. The nearest is 'learning_rate'"),
        ("options.evidence.confidance=x", "'options.evidence.confidance'. The nearest is 'confidence'"),
        ("losses.depth.wieght=1", "nearest is 'weight'"),
        ("losses.nromal=false", "nearest is 'normal'"),
        ("losses.depth=0.5", "'losses.depth' must hold keys and values"),
        ("state_architecture=legasy", "nearest is 'legacy'"),
        ("preset=quik", "nearest is 'quick'"),
        ("steps=1.5", "'steps' must be int"),
        ("steps=0", "'steps' must be >= 1"),
        ("data.metric=no", "'data.metric' must be bool"),
        ("optimizer.learning_rate=.nan", "must be float"),
        ("precision=fp16", "bf16"),
        ("data.context_views=17", "<= 16"),
        ("volume.shape=[8,8]", "volume.shape"),
        ("volume.shape=[9999,9999,9999]", "voxels at most"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_errors_name_the_key_and_the_fix(override, message):
    with pytest.raises(UserError, match=message):
        load_config(plugin="evidence_residual", overrides=[override])


@pytest.mark.parametrize(
    ("text", "message"), [("steps: 1\nsteps: 2", "duplicate"), ("- 1", "keys and values"), ("a: [", "YAML")]
)
def test_invalid_files_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message) as caught:
        load_config_from_text(tmp_path, text)
    assert "config.yaml" in str(caught.value)


def test_losses_given_with_their_options_keep_them():
    assert load_config(losses={"residual_penalty": {"weight": 3}}).losses["residual_penalty"] == {"weight": 3}
