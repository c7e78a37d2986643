"""The slice of a genome that holds each parameter of a module."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.genomes.individual import Array


class Layout:
    """The evolving parameters of a module, in `parameters()` order.

    `patterns` selects among the trainable ones by name ("fc.weight"), submodule ("fc") or wildcard.
    Genes are float32, whatever the floating-point type of the module.
    """

    def __init__(self, module: nn.Module, patterns: Sequence[str] | None = None) -> None:
        trainable = {name: each for name, each in module.named_parameters() if each.requires_grad}
        if not trainable:
            raise InputError("The model has no trainable parameters.")
        self.shapes = {name: parameter.shape for name, parameter in trainable.items()}
        if patterns:
            chosen = {name for pattern in patterns for name in self.match_names(pattern)}
            self.shapes = {name: shape for name, shape in self.shapes.items() if name in chosen}
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        ends = accumulate(self.sizes)
        self.slices = {
            name: slice(end - size, end)
            for name, size, end in zip(self.shapes, self.sizes, ends, strict=True)
        }
        self.fan_ins = _find_fan_ins(module, self.shapes)

    def unpack(self, genes: Tensor) -> dict[str, Tensor]:
        """View genes of the shape (..., size) as named parameters of the shape (..., *shape)."""
        leading_shape = genes.shape[:-1]
        parts = genes.split_with_sizes(self.sizes, -1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(leading_shape + shape) for (name, shape), part in pairs}

    def read(self, module: nn.Module) -> Tensor:
        """Return a copy of the module's genes, on the CPU."""
        genes = torch.empty(self.size, dtype=torch.float32)
        for name, target in self.unpack(genes).items():
            target.copy_(module.get_parameter(name).detach())
        return genes

    def write(self, module: nn.Module, genes: Tensor) -> None:
        """Copy genes into the module."""
        if genes.shape != (self.size,):
            raise InputError(f"The model has {self.size:,} genes, got {tuple(genes.shape)}.")
        for name, value in self.unpack(genes).items():
            module.get_parameter(name).detach().copy_(value)

    def holds_genes(self, module: nn.Module, genes: Array | None) -> bool:
        """Tell whether the module's weights are these genes, rounded to the module's type."""
        if genes is None or genes.shape != (self.size,):
            return False
        values = self.unpack(torch.from_numpy(genes))
        parameters = {name: module.get_parameter(name) for name in values}
        return all(each.equal(values[name].to(each)) for name, each in parameters.items())

    def draw(self, module: nn.Module, count: int) -> Tensor:
        """Draw genomes as the module's layers initialise themselves, from torch's generator."""
        genomes = torch.full((count, self.size), torch.nan)
        if not count:
            return genomes
        scratch = self._copy_for_reset(module)
        parameters = [scratch.get_parameter(name) for name in self.shapes]
        resettable = self._list_resettable_owners(scratch)
        views = self.unpack(genomes)
        # The layers write straight into the genomes, so no second copy of the weights exists.
        for rows in zip(*views.values(), strict=True):
            for parameter, row in zip(parameters, rows, strict=True):
                parameter.data = row
            for owner in resettable:
                owner.reset_parameters()
        # A parameter that no layer resets varies around its mean, by its standard deviation.
        for name, gene_slice in self.slices.items():
            if views[name][0].isnan().any():
                values = module.get_parameter(name).detach().float()
                deviation = float(values.std(correction=0)) or 0.1 / values.numel() ** 0.5
                genomes[:, gene_slice].normal_(float(values.mean()), deviation)
        return genomes

    def _list_resettable_owners(self, module: nn.Module) -> list[Any]:
        owners = dict.fromkeys(get_owner(module, name) for name in self.shapes)
        return [owner for owner in owners if hasattr(owner, "reset_parameters")]

    def _copy_for_reset(self, module: nn.Module) -> nn.Module:
        """Copy the module, but of its weights only the frozen ones that a reset may overwrite."""
        evolving = {id(module.get_parameter(name)) for name in self.shapes}
        memo: dict[int, Any] = {id(parameter): parameter for parameter in module.parameters()}
        for owner in self._list_resettable_owners(module):
            for parameter in owner.parameters():
                if id(parameter) not in evolving:
                    memo[id(parameter)] = nn.Parameter(
                        parameter.detach().to("cpu", copy=True), False
                    )
        memo |= {key: nn.Parameter(torch.empty(0)) for key in evolving}
        return deepcopy(module, memo)

    def compute_scales(self) -> dict[str, float]:
        """Return for each parameter the change that moves its layer's outputs by about one."""
        # A bias has to match the sum over all inputs, so it needs a larger change.
        return {
            name: min(1, self.fan_ins[name] ** -0.5 * (1 if len(shape) > 1 else 3))
            for name, shape in self.shapes.items()
        }

    def get_input_directions(self) -> Mapping[str, Tensor]:
        """Return for some matrices a typical input, toward which their rank-one noise is turned."""
        return {}

    def expand_per_gene(self, values: Iterable[float]) -> Tensor:
        """Repeat a number for each parameter over that parameter's genes."""
        numbers = torch.tensor(list(values), dtype=torch.float32)
        return numbers.repeat_interleave(torch.tensor(self.sizes))

    def match_names(self, pattern: str) -> list[str]:
        """Return the names that a name, a submodule or a wildcard stands for."""
        if names := [name for name in self.shapes if _matches(name, pattern)]:
            return names
        raise build_unknown_name_error("trainable parameter", pattern, self.shapes)


def is_selected(name: str, patterns: Sequence[str] | None) -> bool:
    """Tell whether the option `parameters` selects a trainable parameter."""
    return not patterns or any(_matches(name, pattern) for pattern in patterns)


def get_owner(module: nn.Module, parameter_name: str) -> nn.Module:
    """Return the submodule that holds a parameter."""
    return module.get_submodule(parameter_name.rpartition(".")[0])


def has_transposed_weight(layer: nn.Module) -> bool:
    """Tell whether a layer is Hugging Face's `Conv1D`, whose weight is (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _find_fan_ins(module: nn.Module, shapes: dict[str, torch.Size]) -> dict[str, int]:
    """Return the number of inputs that each output of a parameter's layer sums over."""
    by_parameter: dict[int, int] = {}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                fan_in = 1
            elif has_transposed_weight(layer):
                fan_in = parameter.shape[:1].numel()
            else:
                fan_in = parameter.shape[1:].numel()
            # An embedding that is tied to an output layer takes that layer's fan-in.
            by_parameter[id(parameter)] = max(fan_in, by_parameter.get(id(parameter), 1))
    fan_ins, by_owner = {}, {}
    for name, shape in shapes.items():
        owner = get_owner(module, name)
        if len(shape) > 1:
            by_owner[owner] = by_parameter[id(module.get_parameter(name))]
        # A vector takes the fan-in of its layer's matrix, or else its own size.
        fan_ins[name] = by_owner.get(owner, shape.numel())
    return fan_ins


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
