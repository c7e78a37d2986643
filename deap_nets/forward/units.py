"""A module's outputs when noise is added to the units of one linear layer.

Candidates are additional rows of one batch, so the module's own code runs them all at once. They
share their weights, and the layers before the perturbed one are computed once.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from deap_nets.forward.calls import Call, LinearInterceptor, get_base
from deap_nets.forward.copying import copy_module
from deap_nets.forward.network import Network
from deap_nets.forward.probing import outputs_match

# The largest `Layer.replication_offset` that is tried before the input itself is replicated.
MAX_REPLICATION_OFFSET = 4
PROBE_CANDIDATES, PROBE_NOISE_SCALE = 3, 3.0
# The gene scale of layer normalisation, whose gradient estimate from weight perturbation is noisy.
NORMALISATION_SCALE = 0.05
# Returns noise for the (rows, units) output of a call.
NoiseSampler = Callable[[Tensor], Tensor]


class ForwardTrace(NamedTuple):
    """The record of one forward pass."""

    inputs: Tensor
    calls: list[Call]
    # The output of each call, without noise.
    activations: list[Tensor]
    # The (rows, units) noise that was added to a call's output, by the index of the call.
    added_noise: dict[int, Tensor]
    outputs: Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    """All calls with one weight tensor. Its units are their output values for one row."""

    weight: Tensor
    # The axis of the calls' outputs that indexes the rows.
    row_axis: int
    unit_count: int = 0
    # The number of time steps or tokens of one row that the layer is applied to.
    position_count: int = 1
    # A skip connection needs a copy of its rows for each candidate too. So the batch is replicated
    # this many calls before the layer's first call, or at the module's input for None.
    replication_offset: int | None = 0

    def find_calls(self, trace: ForwardTrace) -> list[int]:
        """Return the indices of this layer's calls in `trace`."""
        return [index for index, call in enumerate(trace.calls) if call.weight is self.weight]

    def find_first_replicated_call(self, trace: ForwardTrace) -> int:
        """Return the first call whose output has rows for each candidate, or -1 for the input."""
        if self.replication_offset is None:
            return -1
        return max(-1, self.find_calls(trace)[0] - self.replication_offset)

    def count_units_per_call(self, trace: ForwardTrace) -> list[int]:
        """Return the number of units of each of this layer's calls."""
        row_count = len(trace.inputs)
        return [trace.activations[index].numel() // row_count for index in self.find_calls(trace)]

    def get_activations(self, trace: ForwardTrace) -> Tensor:
        """Return the (rows, units) outputs of this layer's calls."""
        parts = [
            trace.activations[index].movedim(self.row_axis, 0).reshape(len(trace.inputs), -1)
            for index in self.find_calls(trace)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class UnitNetwork:
    """A copy of a network, without its frozen stem, whose `layers` accept noise on their units.

    A layer is included only if, on `sample`, a batch of candidates gives the same outputs as the
    candidates one at a time.

    Attributes:
        genes: The genome that the module's parameters are views of.
        gene_scales: The unit of each gene's learning rate and weight perturbation.
        layers: The layers whose units can be perturbed.
        covered_ids: The ids of the parameters whose gradient follows from those of `layers`.
        uncovered_names: The names of the other evolving parameters.
    """

    def __init__(self, network: Network, sample: Tensor) -> None:
        copies: Any = copy_module(nn.ModuleList([network.module, network.tail]))
        full_module, self.module = copies
        self.layout, self.genes = network.layout, network.sample_trial_genomes(1)[0].clone()
        self.names_by_id: dict[int, str] = {}
        for name, view in self.layout.unpack(self.genes).items():
            full_module.get_parameter(name).requires_grad_(False).data = view
            self.names_by_id[id(full_module.get_parameter(name))] = name
        self.row_axes: dict[int, int] = {}
        self.layers: list[Layer] = []
        self.covered_ids: set[int] = set()
        trace = self._find_layers(sample)
        self.gene_scales = self._compute_gene_scales(trace).to(self.genes.device)
        self.uncovered_names = [
            name for key, name in self.names_by_id.items() if key not in self.covered_ids
        ]

    @cached_property
    def uncovered_indices(self) -> Tensor:
        """The indices of the genes of `uncovered_names`."""
        flags = (name in self.uncovered_names for name in self.layout.shapes)
        return self.layout.expand_per_gene(flags).nonzero().squeeze(1).to(self.genes.device)

    def trace_forward(
        self,
        inputs: Tensor,
        samplers: Mapping[Layer, NoiseSampler] | None = None,
        observer: Callable[[Any, Any], None] | None = None,
    ) -> ForwardTrace:
        """Run the module and record its calls. A layer in `samplers` gets that sampler's noise."""
        samplers_by_id = {id(layer.weight): sampler for layer, sampler in (samplers or {}).items()}
        calls, activations, added_noise = [], [], {}

        def record_call(call: Call) -> Tensor:
            if observer:
                observer(call.input, None)
            # The module may later modify a call's input or output in place.
            calls.append(call._replace(input=call.input.clone()))
            activations.append(output := call.output())
            if id(call.weight) not in samplers_by_id:
                return output.clone()
            row_axis = self.row_axes[id(call.weight)]
            units = output.movedim(row_axis, 0).reshape(len(inputs), -1)
            added_noise[len(calls) - 1] = noise = samplers_by_id[id(call.weight)](units)
            return _add_noise(output, noise[None], row_axis, len(inputs))

        with LinearInterceptor(record_call, observer):
            outputs = self.module(inputs.clone())
        return ForwardTrace(inputs, calls, activations, added_noise, outputs)

    def compute_perturbed_outputs(
        self, trace: ForwardTrace, layer: Layer, noise: Tensor, reuse_trace: bool = True
    ) -> Tensor:
        """Return the (candidates, rows, ...) outputs for `noise` on `layer`.

        `noise` has the shape (candidates, rows, units), where one row stands for all. The other
        layers get the noise that they got in `trace`. With `reuse_trace`, the outputs of calls
        that `noise` cannot affect are taken from `trace`.
        """
        layer_calls, call_indices = layer.find_calls(trace), count()
        first_replicated = layer.find_first_replicated_call(trace)
        noise_parts = noise.split(layer.count_units_per_call(trace), dim=2)
        noise_by_call = {index: added[None] for index, added in trace.added_noise.items()}
        noise_by_call |= zip(layer_calls, noise_parts, strict=True)
        inputs = torch.cat([trace.inputs] * (len(noise) if first_replicated < 0 else 1))

        def execute_call(call: Call) -> Tensor:
            index, row_axis = next(call_indices), self.row_axes.get(id(call.weight))
            if row_axis is None or index >= len(trace.calls):
                return call.output()
            is_cached = reuse_trace and (
                index <= layer_calls[0] or _is_unmodified_view(call.input, inputs)
            )
            output = trace.activations[index] if is_cached else call.output()
            if index in noise_by_call:
                output = _add_noise(output, noise_by_call[index], row_axis, len(trace.inputs))
            if is_cached and index not in layer_calls:
                copy_count = len(noise) if index >= first_replicated else 1
                return torch.cat([output] * copy_count, row_axis)
            return output

        with LinearInterceptor(execute_call):
            outputs = self.module(inputs)
        return outputs.reshape(len(noise), *trace.outputs.shape)

    def accumulate_gradient(
        self, gradient: Tensor, trace: ForwardTrace, layer: Layer, unit_gradient: Tensor
    ) -> None:
        """Add to the genome's `gradient` what follows from a layer's (rows, units) gradient."""
        row_axis, gradients_by_name = layer.row_axis, self.layout.unpack(gradient)
        parts = unit_gradient.split(layer.count_units_per_call(trace), dim=1)
        for index, part in zip(layer.find_calls(trace), parts, strict=True):
            call, shape = trace.calls[index], trace.activations[index].movedim(row_axis, 0).shape
            output_gradient = part.reshape(shape).movedim(0, row_axis)
            if id(call.weight) in self.covered_ids:
                name = self.names_by_id[id(call.weight)]
                gradients_by_name[name].add_(call.compute_weight_gradient(output_gradient))
            if id(call.bias) in self.covered_ids:
                name = self.names_by_id[id(call.bias)]
                gradients_by_name[name].add_(call.to_channel_matrix(output_gradient).sum(dim=0))

    def _find_layers(self, sample: Tensor) -> ForwardTrace:
        """Set `layers`, `row_axes` and `covered_ids`, and return the trace on `sample`."""
        # The tensors that the module also uses outside the calls of an accepted layer.
        excluded_ids: set[int] = set()

        def exclude_arguments(arguments: Any, result: Any) -> None:
            # Reading metadata is harmless, and a view counts as its base wherever it is used.
            is_view = get_base(result) is not result
            if not (is_view or isinstance(result, torch.Size | torch.dtype | torch.device | int)):
                excluded_ids.update(id(get_base(leaf)) for leaf in tree_leaves(arguments))

        trace = self.trace_forward(sample, observer=exclude_arguments)
        for call in trace.calls:
            views = [each for each in (call.weight, call.bias) if get_base(each) is not each]
            excluded_ids.update(id(get_base(view)) for view in views)
        axes = _find_row_axes(trace, self.trace_forward(torch.cat([sample, sample])))
        # A weight that is recomputed in each pass cannot be recognised in the next one.
        self.row_axes = {key: axes[key] for key in map(id, self.module.parameters()) if key in axes}
        for key, weight in {id(call.weight): call.weight for call in trace.calls}.items():
            layer = Layer(weight, self.row_axes.get(key, 0))
            layer = replace(layer, unit_count=sum(layer.count_units_per_call(trace)))
            layer = replace(layer, position_count=_count_positions(trace, layer))
            bias_ids = (id(trace.calls[index].bias) for index in layer.find_calls(trace))
            parameter_ids = {key, *bias_ids} & self.names_by_id.keys()
            # The variance of the estimate grows with the number of perturbed values.
            has_lower_variance = weight.ndim == 2 or layer.unit_count <= weight.numel()
            is_eligible = parameter_ids and key in self.row_axes and has_lower_variance
            if is_eligible and (verified_layer := self._verify_batching(trace, layer)):
                self.layers.append(verified_layer)
                self.covered_ids |= parameter_ids
            else:
                excluded_ids |= parameter_ids
        self.covered_ids -= excluded_ids
        return trace

    def _compute_gene_scales(self, trace: ForwardTrace) -> Tensor:
        """Return the layout's scales, with those of sequence models' parameters replaced."""
        scales_by_id = {}
        for call in trace.calls:
            if call.addend is not None:
                scales_by_id[id(call.weight)] = 1.0
            elif call.function is nn.functional.embedding:
                scales_by_id[id(call.weight)] = call.weight.shape[1] ** -0.5
        for layer in self.module.modules():
            if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
                scales_by_id |= dict.fromkeys(map(id, layer.parameters()), NORMALISATION_SCALE)
        scales = self.layout.compute_scales()
        for key in scales_by_id.keys() & self.names_by_id.keys():
            scales[self.names_by_id[key]] = scales_by_id[key]
        return self.layout.expand_per_gene(scales.values())

    def _verify_batching(self, trace: ForwardTrace, layer: Layer) -> Layer | None:
        """Return `layer` with the smallest replication offset that gives correct outputs."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(PROBE_CANDIDATES, 1, layer.unit_count, generator=generator)
        noise = PROBE_NOISE_SCALE * noise.to(trace.inputs.device)
        expected = torch.cat(
            [self.compute_perturbed_outputs(trace, layer, row, False) for row in noise.split(1)]
        )
        max_offset = min(layer.find_calls(trace)[0], MAX_REPLICATION_OFFSET)
        for offset in (*range(max_offset + 1), None):
            layer = replace(layer, replication_offset=offset)
            try:
                if outputs_match(self.compute_perturbed_outputs(trace, layer, noise), expected):
                    return layer
            except Exception:  # the user's code may reject the larger batch with any exception
                continue
        return None


def _count_positions(trace: ForwardTrace, layer: Layer) -> int:
    """Return the number of feature vectors that `layer` produces for a row; 1 for a convolution."""
    index = layer.find_calls(trace)[0]
    if trace.calls[index].is_convolution:
        return 1
    return max(1, layer.unit_count // trace.activations[index].shape[-1])


def _find_row_axes(single: ForwardTrace, double: ForwardTrace) -> dict[int, int]:
    """Return the output axis that doubles with the rows, by the id of each weight that has one."""
    if [call.weight.shape for call in single.calls] != [call.weight.shape for call in double.calls]:
        return {}
    axes: dict[int, set[int | None]] = {}
    for call, small, large in zip(
        single.calls, single.activations, double.activations, strict=True
    ):
        doubled = [axis for axis, size in enumerate(small.shape) if large.shape[axis] == 2 * size]
        is_row_axis = (
            len(doubled) == 1
            and large.numel() == 2 * small.numel()
            and small.shape[doubled[0]] % len(single.inputs) == 0
        )
        axes.setdefault(id(call.weight), set()).add(doubled[0] if is_row_axis else None)
    return {key: axis for key, (axis, *others) in axes.items() if axis is not None and not others}


def _add_noise(output: Tensor, noise: Tensor, row_axis: int, row_count: int) -> Tensor:
    """Add (candidates, rows, units) `noise` to the `output` of one or all candidates; broadcast."""
    rows_first = output.movedim(row_axis, 0)
    perturbed = rows_first.reshape(-1, row_count, noise.shape[2]) + noise
    return perturbed.view(-1, *rows_first.shape[1:]).movedim(0, row_axis).contiguous()


def _is_unmodified_view(view: Tensor, base: Tensor) -> bool:
    shares_storage = view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
    return shares_storage and not base._version
