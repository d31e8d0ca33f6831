"""Checks of serialization and determinism."""

from pathlib import Path
from tempfile import TemporaryDirectory

from contracts.adapters.modules import MODULE_KINDS, ModuleAdapter, sample_inputs
from contracts.assertions import require_close, require_close_records
from contracts.outcomes import define_check
from contracts.samples import Case
from core.io import load_tensors, save_tensors
from core.records import SceneState
from core.storage import load_state, save_state


@define_check(
    "safetensors_round_trip",
    *MODULE_KINDS,
    fix="Store every value that is trained or randomly initialized in a parameter or a buffer.",
)
def check_safetensors_round_trip(adapter: ModuleAdapter) -> None:
    """Weights saved as safetensors make another instance give the same output, and a state reloads unchanged."""
    original, copy = adapter.build_trained_module().eval(), adapter.build_module(seed=1).eval()
    inputs = sample_inputs(Case())
    with TemporaryDirectory() as directory:
        save_tensors(path := Path(directory) / "weights.safetensors", "weights", original.state_dict())
        copy.load_state_dict(load_tensors(path, "weights")[0])
        actual, expected = (adapter.compute_outputs(module, inputs) for module in (copy, original))
        require_close(actual, expected, "after loading the weights")
        if isinstance(state := adapter.call_module(original, adapter.prepare_argument(inputs)), SceneState):
            save_state(state, path := Path(directory) / "state.safetensors")
            require_close_records(load_state(path, registry=adapter.registry), state, "after loading the state")


@define_check(
    "seeded_repeatability",
    *MODULE_KINDS,
    fix="Draw random numbers from torch's default generator, which the trainer seeds at every step.",
)
def check_seeded_repeatability(adapter: ModuleAdapter) -> None:
    """One seed gives the same weights, outputs and gradients, bit for bit."""
    first, second = adapter.build_trained_module(), adapter.build_trained_module()
    require_close(second.state_dict(), first.state_dict(), "in a second training")
    results = (adapter.compute_outputs_and_gradients(module, sample_inputs(Case())) for module in (first, second))
    for expected, actual in zip(*results, strict=True):
        require_close(actual, expected, "in a second run")
