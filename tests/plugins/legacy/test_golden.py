"""Pins `legacy`'s parameter names and output. If this fails, undo the change. Never regenerate the file."""

import json
from pathlib import Path

import torch

from core import Cameras, Views, Volume
from core.networks.config import NetworkConfig
from plugins.legacy.architecture import Legacy

GOLDEN = Path(__file__).parents[2] / "fixtures" / "legacy_golden.json"


def waves(shape, phase):
    """Values that depend on no random generator."""
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (0.37 * index**1.3 + phase).sin().view(shape)


def observed():
    model = Legacy(NetworkConfig(image_channels=3, state_channels=4, blocks=3, image_pixels=320))
    with torch.no_grad():
        for phase, (_, parameter) in enumerate(sorted(model.named_parameters())):
            parameter.copy_(
                waves(parameter.shape, phase) / parameter[0].numel() ** 0.5 * (1 if parameter.ndim > 1 else 0.1)
            )
    twist = (0.1 * waves((1, 3, 3, 3), 1)).triu(1)
    poses = torch.eye(4, dtype=torch.float64).repeat(1, 3, 1, 1)
    poses[..., :3, :3], poses[..., :3, 3] = (twist - twist.mT).matrix_exp(), 0.3 * waves((1, 3, 3), 2)
    intrinsics = poses.new_tensor([[22, 0.5, 13], [0, 24, 9], [0, 0, 1]]).expand(1, 3, 3, 3)
    context = Views(0.5 + 0.5 * waves((1, 3, 3, 19, 27), 3).float(), Cameras(poses, intrinsics, 19, 27))
    volume = Volume(poses[:, 0, :3, :3], poses.new_tensor([[-1.2, -0.8, 0.5]]), poses.new_tensor([0.5]), (5, 3, 4))
    state = model(context, volume)
    assert state.evidence is None
    return {
        "parameters": {name: list(value.shape) for name, value in model.state_dict().items()},
        "default_parameters": {name: list(value.shape) for name, value in Legacy().state_dict().items()},
        "density_logits": state.density_logits.flatten().tolist(),
        "color": state.color.flatten().tolist(),
    }


def test_parameter_names_and_output_are_unchanged():
    golden, found = json.loads(GOLDEN.read_text()), observed()
    for names in ("parameters", "default_parameters"):
        assert found[names] == golden[names]
    for output in ("density_logits", "color"):
        torch.testing.assert_close(torch.tensor(found[output]), torch.tensor(golden[output]), atol=1e-5, rtol=0)
