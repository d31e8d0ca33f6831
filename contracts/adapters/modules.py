"""One interface to architectures, models and losses, so that each check is written once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from contracts.gradients import Tensors, compute_gradients, reduce_to_scalar
from contracts.outcomes import CannotRun, require
from contracts.samples import Case, add_required_parts, sample_state, sample_window
from core.config import merge_mappings, structure
from core.extension import Architecture, Loss, LossOutput
from core.extras import MissingExtra
from core.models import SceneModel, build_record
from core.randomness import fork_seeded_rng
from core.records import Record, SceneState, TensorRecord, Volume, Window
from core.registry import Registry
from core.stereo import fit_volume
from core.training import RECORD_PARTS, merge_loss_output

MODULE_KINDS = ("architecture", "model", "loss")
TRAINING_STEPS = 4
# The key of the gradient for the stub model, which produces the records that losses are checked on.
STUB_MODEL = "the model"


@attrs.frozen(eq=False)
class Inputs(TensorRecord):
    """A window, its volume, and the residuals that serve as the stub model's parameters."""

    separate_axes = ("window",)

    window: Window
    volume: Volume
    residual: Tensor


def sample_inputs(case: Case, window: Window | None = None) -> Inputs:
    """Return the inputs of `case`, with `window` instead of its own if one is given."""
    window = window or sample_window(case)
    with fork_seeded_rng(case.seed, 0, "contract residual"):
        residual = 0.2 * torch.randn(case.batch, 4, *case.grid)
    return Inputs(window, fit_volume(window.context, window.metric, case.volume), residual)


class ModuleAdapter(ABC):
    """A plugin that is an `nn.Module`. Each check builds its own instances, with the plugin's `smoke` options."""

    def __init__(self, plugin: type[Any], registry: Registry) -> None:
        self.plugin, self.registry = plugin, registry
        presets = merge_mappings(plugin.presets.get("*", {}), plugin.presets.get("smoke", {}))
        self.config = structure(presets.get("options", {}), plugin.Config, "options")

    def build_module(self, seed: int = 0) -> Any:
        """Return a new instance whose weights are initialized from `seed`."""
        with fork_seeded_rng(seed, 0, "contract weights"):
            try:
                return self.plugin(self.config)
            except MissingExtra as error:
                raise CannotRun(f"it needs the '{error.extra}' extra") from None

    def build_trained_module(self) -> Any:
        """Return an instance after `TRAINING_STEPS` updates, since zero-initialized heads hide most faults."""
        module: nn.Module = self.build_module()
        if parameters := list(_get_trainable_parameters(module).values()):
            optimizer, inputs = torch.optim.Adam(parameters, lr=1e-2), sample_inputs(Case())
            for _ in range(TRAINING_STEPS):
                if (total := reduce_to_scalar(self.compute_outputs(module, inputs))).requires_grad:
                    total.backward()
                optimizer.step()
                optimizer.zero_grad()
        return module

    def compute_outputs(self, module: Any, inputs: Inputs) -> Tensors:
        """Call `module` under a fixed seed, as the trainer does, and return its output tensors by name."""
        with fork_seeded_rng(0, 0, "contract step"):
            return self.flatten_output(self.call_module(module, self.prepare_argument(inputs)))

    def trace_outputs(self, module: nn.Module, inputs: Inputs) -> tuple[Tensors, Tensors]:
        """Return the outputs and the leaves of their graph: the trainable parameters, and `STUB_MODEL`."""
        inputs = attrs.evolve(inputs, residual=inputs.residual.clone().requires_grad_())
        return self.compute_outputs(module, inputs), _get_trainable_parameters(module) | {
            STUB_MODEL: inputs.residual
        }

    def compute_outputs_and_gradients(self, module: nn.Module, inputs: Inputs) -> tuple[Tensors, Tensors]:
        """Run the forward and backward passes."""
        outputs, leaves = self.trace_outputs(module, inputs)
        with torch.autocast(inputs.residual.device.type, enabled=False):
            return outputs, compute_gradients(reduce_to_scalar(outputs), leaves)

    def flatten_output(self, output: Any) -> Tensors:
        """Return the tensors of the module's `output` by name."""
        return dict(output.named_tensors())

    def prepare_argument(self, inputs: Inputs) -> TensorRecord:
        """Return the argument of `call_module`."""
        return inputs

    @abstractmethod
    def call_module(self, module: Any, argument: Any, /) -> Any:
        """Call `module`, and check the type and shapes of its output."""


class ArchitectureAdapter(ModuleAdapter):
    """An architecture, called on context views."""

    def call_module(self, module: Any, inputs: Inputs) -> SceneState:
        """Return the state."""
        state = module(inputs.window.context, inputs.volume)
        require(isinstance(state, SceneState), f"forward returned a {type(state).__name__}, not a SceneState")
        actual, expected = ((len(volume.corner), *volume.shape) for volume in (state.volume, inputs.volume))
        require(actual == expected, f"the state's batch size and grid are {actual}, for a volume of {expected}")
        if state.evidence and state.evidence.provenance_indices is None:
            source_count, view_count = state.evidence.provenance.shape[1], inputs.window.context.cameras.count
            require(
                source_count == view_count, f"provenance has {source_count} sources, for {view_count} context views"
            )
        return state


class ModelAdapter(ModuleAdapter):
    """A model, called on a window with everything in its `supplies` as needs."""

    def call_module(self, module: Any, inputs: Inputs) -> Record:
        """Return the record."""
        record = module(inputs.window, module.supplies)
        require(isinstance(record, Record), f"forward returned a {type(record).__name__}, not a Record")
        actual, expected = len(record.prediction), len(inputs.window.metric)
        require(actual == expected, f"the record has batch size {actual}, not {expected}")
        return record

    def flatten_output(self, output: Any) -> Tensors:
        """Omit the labels, which may hold NaN."""
        return {name: value for name, value in output.named_tensors() if not name.startswith("scene.truth.")}


class LossAdapter(ModuleAdapter):
    """A loss, called on a record that holds only the optional parts in its `needs`."""

    def prepare_argument(self, inputs: Inputs) -> Record:
        """Render the stub model's state, and run the losses that provide this one's needs."""
        providers = self._build_providers(self.plugin, ())
        needs = frozenset(self.plugin.needs).union(*(provider.needs for provider in providers))
        auxiliary_outputs = self._compute_auxiliary_outputs(inputs, needs)
        state = sample_state(inputs.volume, inputs.window.context.cameras.count, inputs.residual)
        state = attrs.evolve(state, context_cameras=inputs.window.context.cameras)
        record = add_required_parts(build_record(state, inputs.window, needs), needs)
        if auxiliary_outputs:
            record = attrs.evolve(record, shared=auxiliary_outputs)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            record = attrs.evolve(record, prediction=record.prediction.bfloat16())
        for provider in providers:
            record = merge_loss_output(record, provider.to(inputs.residual.device)(record))
        return record

    def call_module(self, module: Any, record: Record) -> LossOutput:
        """Return the loss's output."""
        output = module(record)
        require(isinstance(output, LossOutput), f"forward returned a {type(output).__name__}, not a LossOutput")
        for name, value in {**output.terms, **output.metrics}.items():
            shape = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            require(shape == (), f"'{name}' is {shape}, not a scalar tensor")
        require(
            set(output.shared) == set(module.provides),
            f"it shares {sorted(output.shared)} but provides {sorted(module.provides)}",
        )
        merge_loss_output(record, output)
        return output

    def flatten_output(self, output: Any) -> Tensors:
        """Return the terms, the shared tensors and the weight map."""
        weight_map = {} if output.weight_map is None else {"weight_map": output.weight_map}
        return _add_prefix("term", output.terms) | _add_prefix("shared", output.shared) | weight_map

    def find_supplier(self, need: str) -> type[Architecture] | None:
        """Return an architecture that has `need` among its auxiliary outputs, or None."""
        if need in SceneModel.supplies | RECORD_PARTS:
            return None
        architectures = (entry.plugin for entry in self.registry.list_entries(Architecture.kind))
        return next((architecture for architecture in architectures if need in architecture.supplies), None)

    def _compute_auxiliary_outputs(self, inputs: Inputs, needs: frozenset[str]) -> Tensors:
        """Run the architectures that supply `needs`. Their outputs are made to depend on the stub model."""
        outputs: Tensors = {}
        for supplier in dict.fromkeys(filter(None, map(self.find_supplier, sorted(needs)))):
            architecture = ArchitectureAdapter(supplier, self.registry).build_module().to(inputs.residual.device)
            with torch.no_grad():
                outputs |= architecture.encode_with_auxiliary_outputs(inputs.window.context, inputs.volume)[1]
        # This adds zero. Auxiliary outputs have no fixed batch axis, so they depend on the whole batch.
        offset = inputs.residual.mean() - inputs.residual.mean().detach()
        return {name: values + offset if values.is_floating_point() else values for name, values in outputs.items()}

    def _build_providers(self, loss: type[Loss], dependents: tuple[type[Loss], ...]) -> list[Loss]:
        providers: list[Loss] = []
        for need in sorted(frozenset(loss.needs) - SceneModel.supplies - RECORD_PARTS):
            if self.find_supplier(need):
                continue
            losses = (entry.plugin for entry in self.registry.list_entries(Loss.kind))
            candidates = (other for other in losses if need in other.provides and other not in (loss, *dependents))
            if (provider := next(candidates, None)) is None:
                raise CannotRun(f"it needs '{need}', which no installed architecture or loss supplies")
            with fork_seeded_rng(0, 0, "contract provider"):
                providers += [
                    *self._build_providers(provider, (*dependents, loss)),
                    provider().requires_grad_(False),
                ]
        return providers


def _add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix} {name}": value for name, value in tensors.items()}


def _get_trainable_parameters(module: nn.Module) -> Tensors:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
