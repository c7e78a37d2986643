"""One copy of a module that takes the weights of one candidate after another."""

from copy import deepcopy

import torch
from torch import nn

from deap_nets.forward.tracing import has_hooks
from deap_nets.genomes.individual import Genes
from deap_nets.genomes.layout import Layout


class WorkingCopy:
    """Its parameters are views of one vector, so loading a candidate copies one array."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self.model = deepcopy(module).requires_grad_(False)
        vector = torch.empty(layout.size, dtype=torch.float32)
        self._genes = vector.numpy()
        self._parameters = [self.model.get_parameter(name) for name in layout.shapes]
        self._views = list(layout.unpack(vector).values())
        self._dtypes = [parameter.dtype for parameter in self._parameters]
        # Any other model may keep state from one call, so each call gets a copy of it.
        self._is_stateless = not (has_hooks(module) or [*module.buffers()]) and all(
            type(part).__module__.startswith("torch.nn") for part in module.modules()
        )

    def load(self, genes: Genes) -> nn.Module:
        """Return the model with these weights, in evaluation mode. The next call overwrites it."""
        self._genes[:] = genes
        for parameter, view, dtype in zip(self._parameters, self._views, self._dtypes, strict=True):
            parameter.data = view if dtype is view.dtype else view.to(dtype)
        if self._is_stateless:
            return self.model.eval() if self.model.training else self.model
        evolving = set(map(id, self._parameters))
        frozen = {id(each): each for each in self.model.parameters() if id(each) not in evolving}
        return deepcopy(self.model, frozen)
