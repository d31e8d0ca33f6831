"""LPIPS, against the lpips package's own code."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import core
from core.scoring.perceptual import load_lpips_weights
from tests.helpers.cli import assert_cli_fails
from tests.helpers.rooms import make_room_window

VGG16 = (64, 64, None, 128, 128, None, 256, 256, 256, None, 512, 512, 512, None, 512, 512, 512)


@pytest.fixture
def weights():
    assert find_spec("lpips"), "These tests need the lpips extra."
    try:
        return load_lpips_weights(torch.device("cpu"))
    except core.UserError as error:
        pytest.skip(str(error))


@pytest.mark.slow
def test_lpips_agrees_with_the_lpips_package(weights, monkeypatch):
    """The package takes VGG's layers from torchvision, which is replaced by a stub here."""
    layers, channels = [], 3
    for width in VGG16:
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()] if width else [nn.MaxPool2d(2)]
        channels = width or channels
    vgg = nn.ModuleDict({"features": nn.Sequential(*layers)})
    vgg.load_state_dict({name: value for name, value in weights.items() if name.startswith("features.")})
    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(models=SimpleNamespace(vgg16=lambda **_: vgg)))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    import lpips

    images = make_room_window(image_size=(50, 70)).context.images[0]
    expected = lpips.LPIPS(net="vgg", verbose=False)(images[:3], images[1:], normalize=True).flatten()
    assert expected.min() > 0.01
    torch.testing.assert_close(core.lpips_distance(images[:3], images[1:]), expected, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_an_evaluation_reports_lpips_for_the_model_and_the_baseline(weights, smoke_run):
    rows = core.evaluate(smoke_run, lpips=True, windows=1).evaluation.rows
    record = core.load_scene_model(smoke_run)(make_room_window(image_size=(24, 32)))
    assert rows["model"]["lpips"] == pytest.approx(
        core.lpips_distance(record.prediction[0], record.target[0]).mean().item()
    )
    assert rows["nearest context view"]["lpips"] > 0.01


def test_the_error_names_the_missing_extra(smoke_run, monkeypatch):
    load_lpips_weights.cache_clear()
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "[lpips]" in assert_cli_fails("eval", smoke_run, "--lpips")
