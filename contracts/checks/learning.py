"""Checks of where gradients flow."""

from contracts.adapters.modules import MODULE_KINDS, STUB_MODEL, LossAdapter, ModuleAdapter, sample_inputs
from contracts.gradients import find_nonzero_gradients, reduce_to_scalar
from contracts.outcomes import define_check, require
from contracts.samples import Case


@define_check(
    "parameters_learn",
    *MODULE_KINDS,
    fix="Remove the unused layer, freeze it with requires_grad_(False), or drop a stray detach(). "
    "A bias that a softmax or a normalization cancels has no gradient: set bias=False.",
)
def check_parameters_learn(adapter: ModuleAdapter) -> None:
    """After a few steps, every parameter has a gradient that is neither zero nor mere rounding error."""
    outputs, leaves = adapter.trace_outputs(adapter.build_trained_module(), sample_inputs(Case()))
    gradients = find_nonzero_gradients(reduce_to_scalar(outputs), leaves)
    unused = [name for name in leaves if name != STUB_MODEL and name not in gradients]
    require(not unused, f"no gradient reaches {', '.join(unused)}")


@define_check(
    "gradient_routes",
    "loss",
    fix="Detach a head's inputs and any weight map, or correct `trains`, which may hold 'model' and 'head'.",
)
def check_gradient_routes(adapter: LossAdapter) -> None:
    """After its head has trained, a loss's gradient flows exactly to the parts in its `trains`."""
    _, gradients = adapter.compute_outputs_and_gradients(adapter.build_trained_module(), sample_inputs(Case()))
    actual = {"model" if name == STUB_MODEL else "head" for name, gradient in gradients.items() if gradient.any()}
    require(
        actual == set(adapter.plugin.trains),
        f"it declares {sorted(adapter.plugin.trains)} but reaches {sorted(actual)} "
        f"(the model's gradient has norm {gradients[STUB_MODEL].norm():.2g})",
    )
