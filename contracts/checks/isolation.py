"""Checks that a module has no side effects and no hidden dependencies."""

import attrs
import torch

from contracts.adapters.modules import MODULE_KINDS, STUB_MODEL, Inputs, LossAdapter, ModuleAdapter, sample_inputs
from contracts.assertions import compute_cosine_similarity, require_close, require_close_records
from contracts.gradients import Tensors, compute_gradients
from contracts.outcomes import CannotRun, define_check, require
from contracts.samples import Case, sample_window
from core.models import SceneModel
from core.randomness import fork_seeded_rng
from core.records import SceneState, Window, concatenate_records


@define_check(
    "inputs_not_modified",
    *MODULE_KINDS,
    fix="Replace in-place operations on inputs, such as *= and clamp_, with ones that return a copy.",
)
def check_inputs_not_modified(adapter: ModuleAdapter) -> None:
    """A call does not modify its inputs."""
    argument = adapter.prepare_argument(sample_inputs(Case()))
    expected = argument.map(torch.clone)
    adapter.call_module(adapter.build_module(), argument)
    require_close_records(argument, expected, "after the call")


@define_check(
    "batch_independence",
    *MODULE_KINDS,
    fix="Reduce within each batch item. Replace BatchNorm with GroupNorm or LayerNorm.",
)
def check_batch_independence(adapter: ModuleAdapter) -> None:
    """One batch item does not affect another. A loss may share a normalizing factor between them."""
    if isinstance(adapter, LossAdapter) and any(map(adapter.find_supplier, adapter.plugin.needs)):
        raise CannotRun("it reads an architecture's auxiliary outputs, which have no batch axis")
    module, original, other = adapter.build_trained_module(), sample_inputs(Case()), sample_inputs(Case(seed=1))
    mixed = concatenate_records([original.map(lambda tensor: tensor[:1]), other.map(lambda tensor: tensor[1:])])
    expected, actual = (_compute_first_item(adapter, module, inputs) for inputs in (original, mixed))
    if not isinstance(adapter, LossAdapter):
        require_close(actual, expected, "when the second item changes, in the first", tolerance=1e-4)
        return
    for name, value in expected.items():
        cosine = compute_cosine_similarity(actual[name], value)
        require(
            cosine > 1 - 1e-6,
            f"when the second item changes, the first's '{name}' changes direction (cosine {cosine:.6f})",
        )


def _compute_first_item(adapter: ModuleAdapter, module: torch.nn.Module, inputs: Inputs) -> Tensors:
    """Return the first batch item of each output. A scalar has no batch axis, so its gradient is used."""
    outputs, leaves = adapter.trace_outputs(module, inputs)
    stub_leaves = {STUB_MODEL: leaves[STUB_MODEL]}
    return {
        name: (value if value.ndim else compute_gradients(value, stub_leaves)[STUB_MODEL])[0]
        for name, value in outputs.items()
    }


@define_check("target_independence", "architecture", "model", fix="Build the state from the context views alone.")
def check_target_independence(adapter: ModuleAdapter) -> None:
    """The state does not change when the target images, cameras or labels do."""
    case, module = Case(), adapter.build_trained_module()
    model = SceneModel(module, case.volume) if adapter.plugin.kind == "architecture" else module
    if "scene" not in model.supplies:
        raise CannotRun("the model builds no state")
    window, other = sample_window(case), sample_window(Case(seed=1)).target
    assert other.normal is not None
    assert other.mask is not None

    def encode_window(window: Window) -> SceneState:
        with fork_seeded_rng(0, 0, "contract step"):
            state: SceneState = model(window, {"scene"}).require_scene().state
        return state

    target = attrs.evolve(other, normal=-other.normal, mask=~other.mask)
    altered = attrs.evolve(window, target=target, context_depth=None)
    require_close_records(encode_window(altered), encode_window(window), "with other targets")
