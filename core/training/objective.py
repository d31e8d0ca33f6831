"""The weighted sum of a set of losses, evaluated in dependency order."""

from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter

import attrs
from jaxtyping import Float
from torch import Tensor, nn

from core.errors import PluginError, UserError
from core.extension.loss import Loss, LossOutput
from core.records import Record
from core.registry.validation import find_name_set_error

# The optional parts of a record other than its scene. A part that is missing is reported by the first call.
RECORD_PARTS = frozenset({"context", "flow", "features", "attention", "model_log_error"})


class Objective(nn.Module):
    """The weighted sum of `losses`. Each of their needs must be in `supplies` or be provided by another loss."""

    def __init__(self, losses: Iterable[Loss], supplies: Collection[str] = RECORD_PARTS) -> None:
        super().__init__()
        losses_by_name = _index_by_name(losses)
        provided = {name for loss in losses_by_name.values() for name in loss.provides}
        available = provided.union(supplies)
        for loss in losses_by_name.values():
            if missing := set(loss.needs) - available:
                raise UserError(
                    f"The loss '{loss.name}' needs {', '.join(sorted(missing))}, which neither the model nor "
                    f"another loss supplies (available: {', '.join(sorted(available))}). "
                    "Add a loss that provides it, or remove this one."
                )
        self.needs = frozenset(need for loss in losses_by_name.values() for need in loss.needs) - provided
        self.order = [losses_by_name[name] for name in _sort_by_dependency(losses_by_name)]
        # The suffix prevents a collision between the name of a loss and an attribute of nn.Module.
        for loss in self.order:
            self.add_module(f"{loss.name}_loss", loss)

    def forward(self, record: Record) -> tuple[Float[Tensor, ""], dict[str, Float[Tensor, ""]]]:
        """Return the total loss of `record`, and each unweighted term and metric by its name in the log."""
        total, metrics = record.prediction.new_zeros(()).float(), {}
        for loss in self.order:
            output: LossOutput = loss(record)
            total = total + loss.config.weight * sum(output.terms.values())
            for name, term in output.terms.items():
                metrics[f"loss/{name}" if name == loss.name else f"loss/{loss.name}/{name}"] = term
            metrics |= {f"{loss.name}/{name}": metric for name, metric in output.metrics.items()}
            record = merge_loss_output(record, output)
        return total, {"loss/total": total, **metrics}


def merge_loss_output(record: Record, output: LossOutput) -> Record:
    """Return `record` with the weight map and the shared tensors of `output`, for the losses that follow."""
    if output.shared:
        record = attrs.evolve(record, shared={**record.shared, **output.shared})
    if output.weight_map is not None:
        weight = output.weight_map if record.weight is None else record.weight * output.weight_map
        record = attrs.evolve(record, weight=weight)
    return record


def _index_by_name(losses: Iterable[Loss]) -> dict[str, Loss]:
    losses_by_name: dict[str, Loss] = {}
    for loss in losses:
        # These losses need not have been registered.
        if error := find_name_set_error(type(loss)):
            raise PluginError(f"The objective was given {type(loss).__name__}, {error}.")
        if loss.name in losses_by_name:
            raise UserError(
                f"Two losses are named '{loss.name}', so their terms and parameters would collide. "
                "Set another `name` on one of the instances."
            )
        losses_by_name[loss.name] = loss
    if not losses_by_name:
        raise UserError("The run has no loss. Add one with --loss.")
    return losses_by_name


def _sort_by_dependency(losses: dict[str, Loss]) -> list[str]:
    def must_precede(earlier: Loss, later: Loss) -> bool:
        return not set(earlier.provides).isdisjoint(later.needs) or (later.is_main and not earlier.is_main)

    graph = {name: [other for other in losses if must_precede(losses[other], losses[name])] for name in losses}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise UserError(f"These losses each need the next one's output: {' -> '.join(error.args[1])}.") from None
