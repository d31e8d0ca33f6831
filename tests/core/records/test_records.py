import attrs
import pytest
import safetensors.torch
import torch

import core
from contracts.samples import Case, sample_window
from core import Cameras, ContractError, UserError, Views
from core.io import load_tensors, save_tensors, tensor_files
from core.records import concatenate_records
from tests.helpers.geometry import make_camera, make_random_state, make_volume

SPECIFIED_FIELDS = {
    "confidence",
    "unknown_probability",
    "provenance",
    "base_density_logits",
    "base_color",
    "density_residual",
    "color_logit_residual",
}


def test_evidence_has_every_specified_field():
    assert set(attrs.fields_dict(core.StateEvidence)) >= SPECIFIED_FIELDS


@pytest.mark.parametrize("field", [*sorted(SPECIFIED_FIELDS), "gate"])
@pytest.mark.parametrize(
    "corrupt", [lambda t: t[..., :-1], lambda t: t[:1], lambda t: t[0], lambda t: t.long(), lambda t: t.numpy()]
)
def test_a_wrong_shape_or_type_is_caught_in_every_field(field, corrupt):
    evidence = make_random_state().evidence
    with pytest.raises(ContractError, match="StateEvidence"):
        attrs.evolve(evidence, **{field: corrupt(getattr(evidence, field))})


def test_axes_must_agree_between_nested_records():
    state, context = make_random_state(), sample_window(Case()).context
    with pytest.raises(ContractError, match=r"grid is \(7, 6, 5\)"):
        attrs.evolve(state, evidence=make_random_state(shape=(7, 6, 5)).evidence)
    with pytest.raises(ContractError, match="volume"):
        attrs.evolve(state, volume=make_volume((7, 6, 5), batch=2))
    with pytest.raises(ContractError, match="view"):
        Views(context.images[:, :2], context.cameras)
    with pytest.raises(ContractError, match="resized"):
        Views(context.images[..., :-1], context.cameras)


@pytest.mark.parametrize(
    ("field", "corrupt", "message"),
    [
        ("confidence", lambda t: t + 1, r"confidence must be finite and in \[0, 1\]"),
        ("unknown_probability", lambda t: t / 2, "1 - confidence"),
        ("provenance", lambda t: t / 2, "sums to 0.5"),
        ("provenance", torch.zeros_like, "confidence must be 0"),
        ("density_residual", lambda t: t * torch.nan, "finite"),
    ],
)
def test_values_out_of_range_are_caught(field, corrupt, message):
    state = make_random_state().validate()
    corrupted = attrs.evolve(
        state, evidence=attrs.evolve(state.evidence, **{field: corrupt(getattr(state.evidence, field))})
    )
    with pytest.raises(ContractError, match=message):
        corrupted.validate()


@pytest.mark.parametrize("scale", [(2, 2, 2, 1), (1, 1, -1, 1)])
def test_a_scaled_or_mirrored_pose_is_caught(scale):
    camera = make_camera((1, 2, 3), (0.1, 0.2, 0.3)).validate()
    with pytest.raises(ContractError, match="rotation"):
        attrs.evolve(camera, camera_to_world=camera.camera_to_world * torch.tensor(scale)).validate()


def test_every_tensor_moves_between_devices():
    for record in (make_random_state(), sample_window(Case())):
        assert {tensor.device.type for _, tensor in record.to("meta").named_tensors()} == {"meta"}


def test_concatenation_undoes_splitting():
    window = sample_window(Case(batch=3))
    joined = concatenate_records([window.map(lambda t: t[:1]), window.map(lambda t: t[1:])])
    torch.testing.assert_close(dict(joined.named_tensors()), dict(window.named_tensors()), rtol=0, atol=0)


@pytest.mark.parametrize("record", [make_random_state(), sample_window(Case()), make_camera((1e7, 2, 3))], ids=type)
def test_records_round_trip_through_safetensors(record, tmp_path):
    core.save_record(record, tmp_path / "record.safetensors")
    loaded = core.load_record(tmp_path / "record.safetensors", type(record))
    for actual in (dict(loaded.named_tensors()), safetensors.torch.load_file(tmp_path / "record.safetensors")):
        torch.testing.assert_close(actual, dict(record.named_tensors()), rtol=0, atol=0)


def test_bad_state_files_are_refused_by_cause(tmp_path, monkeypatch):
    path = tmp_path / "state.safetensors"
    core.save_state(make_random_state(), path)
    stored, header = load_tensors(path, "state")

    with pytest.raises(UserError, match="not a Cameras file"):
        core.load_record(path, Cameras)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        core.load_state(path)
    save_tensors(path, "state", stored | {"color": stored["color"][..., :2]}, layout=header["layout"])
    with pytest.raises(UserError, match="disagrees with its header"):
        core.load_state(path)
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "FORMAT_VERSION", 99)
        core.save_state(make_random_state(), path)
    with pytest.raises(UserError, match="version 99"):
        core.load_state(path)


def test_a_state_is_read_at_world_points():
    state = make_random_state(batch=1)
    values = state.at(torch.tensor([[[2.5 * 0.25, 1.5 * 0.25, 4.5 * 0.25], [-1.0, 0.3, 0.3]]]))
    torch.testing.assert_close(values.color[0, :, 0], state.color[0, :, 2, 1, 4])
    torch.testing.assert_close(values.confidence[0], torch.tensor([state.evidence.confidence[0, 2, 1, 4], 0]))
    assert values.density[0, 1] == 0
