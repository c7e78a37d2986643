"""Forward passes of several candidates, each on the observation of its own episode."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, Protocol

import cloudpickle
import numpy as np
import torch
from torch import nn

from deap_nets.forward.layers import Heaviside
from deap_nets.forward.tracing import Chain, trace_chain
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.layout import Layout
from deap_nets.problems.control.policy import Policy

_ACTIVATIONS: dict[type, Callable[[Array], Array]] = {
    nn.ReLU: lambda x: np.maximum(x, 0),
    nn.Tanh: np.tanh,
    nn.Sigmoid: lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    Heaviside: lambda x: (x > 0).astype(x.dtype),
}


class PolicyBatch(Protocol):
    """The networks of the candidates whose episodes are still running."""

    def __call__(self, inputs: Array) -> Array:
        """Return each candidate's flat outputs for its row of standardized observations."""

    def select_candidates(self, indices: list[int]) -> None:
        """Keep only the candidates at `indices`."""


class ModulePolicyBatch:
    """Runs any network, with one copy of the module for each candidate."""

    def __init__(self, policy: Policy, layout: Layout, genomes: Sequence[Genes]) -> None:
        self.policies = [deepcopy(policy).requires_grad_(False) for _ in genomes]
        for candidate, genes in zip(self.policies, genomes, strict=True):
            layout.write(candidate.network, torch.tensor(genes))
            candidate.reset()

    def __call__(self, inputs: Array) -> Array:
        with torch.no_grad():
            outputs = [
                policy.run_network(torch.from_numpy(row)).numpy()
                for policy, row in zip(self.policies, inputs[:, None], strict=True)
            ]
        return np.concatenate(outputs)

    def select_candidates(self, indices: list[int]) -> None:
        self.policies = [self.policies[index] for index in indices]


class NumpyPolicyBatch:
    """Runs a chain of linear layers and activations, with one NumPy call per layer."""

    def __init__(
        self, policy: Policy, layout: Layout, genomes: Sequence[Genes], chain: Chain
    ) -> None:
        self.policy = policy
        genes = layout.unpack(torch.from_numpy(np.array(genomes)))
        evolved = {id(policy.network.get_parameter(name)): genes[name] for name in genes}

        def stack_parameter(parameter: torch.Tensor) -> Array:
            values = evolved.get(id(parameter), parameter.expand(len(genomes), *parameter.shape))
            return np.ascontiguousarray(values.numpy(force=True))

        # A layer is an activation function, or a list of stacked weights and optional biases.
        self.layers: list[Any] = [
            [stack_parameter(tensor) for tensor in (layer.weight, layer.bias) if tensor is not None]
            if type(layer) is nn.Linear
            else _ACTIVATIONS[type(layer)]
            for layer in chain
        ]

    def __call__(self, inputs: Array) -> Array:
        x = self.policy.arrange_channels(inputs, np).reshape(len(inputs), -1).astype(np.float32)
        for layer in self.layers:
            if callable(layer):
                x = layer(x)
            else:
                x = sum(layer[1:], np.matmul(layer[0], x[:, :, None])[:, :, 0])
        return x

    def select_candidates(self, indices: list[int]) -> None:
        self.layers = [
            layer if callable(layer) else [array[indices] for array in layer]
            for layer in self.layers
        ]


class PolicyBatchFactory:
    """Creates the fastest `PolicyBatch` that can run a policy's network."""

    def __init__(self, policy: Policy, layout: Layout) -> None:
        self.policy, self.layout, self.chain = policy, layout, _trace_numpy_chain(policy)

    def __call__(self, genomes: Sequence[Genes]) -> PolicyBatch:
        if self.chain:
            return NumpyPolicyBatch(self.policy, self.layout, genomes, self.chain)
        return ModulePolicyBatch(self.policy, self.layout, genomes)


def _trace_numpy_chain(policy: Policy) -> Chain | None:
    """Return the network's layers if `NumpyPolicyBatch` supports all of them, else None."""
    if policy.takes_state or _is_stateful(policy):
        return None
    chain = trace_chain(policy.network) or []
    layers = [layer for layer in chain if type(layer) not in (nn.Identity, nn.Dropout)]
    is_flat = policy.mean.ndim == 1
    if layers and type(first := layers[0]) is nn.Flatten and first.start_dim == 1 == -first.end_dim:
        layers, is_flat = layers[1:], True
    is_supported = all(type(layer) in (nn.Linear, *_ACTIVATIONS) for layer in layers)
    return layers if layers and is_flat and is_supported else None


def _is_stateful(policy: Policy) -> bool:
    """Return whether a forward pass modifies the network. True if that cannot be determined."""
    policy = deepcopy(policy)
    policy.reset()
    with suppress(Exception), torch.no_grad():  # pickling a user's object can raise any type
        before = cloudpickle.dumps(policy.network)
        policy.run_network(torch.ones(1, *policy.mean.shape))
        return cloudpickle.dumps(policy.network) != before
    return True
