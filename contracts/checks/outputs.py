"""Checks of the outputs of architectures, models and losses."""

from contracts.adapters.modules import MODULE_KINDS, ModuleAdapter, sample_inputs
from contracts.assertions import require_finite
from contracts.outcomes import Violation, define_check, require
from contracts.samples import Case, sample_degenerate_windows
from core.errors import ContractError
from core.extension import LossOutput

CASES = (
    Case(),
    Case(batch=1, context_views=1, target_views=1, height=17, width=11, grid=(4, 6, 9)),
    Case(batch=3, context_views=2, target_views=3, height=12, width=16, grid=(8, 4, 5)),
    Case(batch=1, context_views=16, height=9, width=13),
)


@define_check(
    "shapes",
    *MODULE_KINDS,
    fix="Read sizes from the inputs. Do not assume a batch of one, a square image or an even size.",
)
def check_shapes(adapter: ModuleAdapter) -> None:
    """The output has the right type and shapes for any batch size, view count, image size and grid."""
    module = adapter.build_module()
    for case in CASES:
        try:
            adapter.compute_outputs(module, sample_inputs(case))
        except (Violation, ContractError, RuntimeError, IndexError) as error:
            raise Violation(f"for {case}: {error}") from error


@define_check(
    "ranges",
    *MODULE_KINDS,
    fix="Bound each output with a sigmoid or a clamp, and mask provenance before normalizing it.",
)
def check_ranges(adapter: ModuleAdapter) -> None:
    """Values are finite and in range, provenance sums to 1 or 0, and weight maps are not negative."""
    for module in (adapter.build_module(), adapter.build_trained_module()):
        output = adapter.call_module(module, adapter.prepare_argument(sample_inputs(Case())))
        require_finite(adapter.flatten_output(output), "the output")
        if not isinstance(output, LossOutput):
            output.validate()
        elif output.weight_map is not None:
            require(output.weight_map.min() >= 0, f"the weight map's minimum is {output.weight_map.min():.3g}")


@define_check(
    "degenerate_inputs",
    *MODULE_KINDS,
    fix="Replace NaN labels with torch.where before any arithmetic, since NaN * 0 is NaN. Use core.masked_mean "
    "for masks that may be empty, and add an epsilon under square roots and divisions.",
)
def check_degenerate_inputs(adapter: ModuleAdapter) -> None:
    """Black images, coincident cameras, empty masks, missing or NaN labels and missed rays give finite results."""
    module, case = adapter.build_trained_module(), Case()
    for description, window in sample_degenerate_windows(case).items():
        try:
            outputs, gradients = adapter.compute_outputs_and_gradients(module, sample_inputs(case, window))
        except (RuntimeError, TypeError, AttributeError) as error:
            raise Violation(f"with {description}: {type(error).__name__}: {error}") from error
        require_finite(outputs, f"with {description}, the output")
        require_finite(gradients, f"with {description}, the gradient for")
