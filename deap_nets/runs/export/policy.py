"""The pipeline from an environment's raw observations to its actions."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from deap_nets.problems.control.policy import Policy
from deap_nets.runs.export.pipeline import Pipeline, encode_one_hot
from deap_nets.runs.export.signature import BATCH_AXIS, TensorSpec


class PolicyPipeline(Pipeline):
    """Takes one input for each leaf of the observation space, and returns the actions."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        policy.reset()
        self.leaves = dict(_iterate_named_leaves(policy.observations, "observation"))
        self.input_specs = [
            TensorSpec(name, str(leaf.dtype), (BATCH_AXIS, *leaf.shape), "Raw values.")
            for name, leaf in self.leaves.items()
        ]

    def forward(self, *observations: Tensor) -> tuple[Tensor]:
        pairs = zip(self.leaves.values(), observations, strict=True)
        features = [part.double() for pair in pairs for part in _flatten_leaf(*pair)]
        return (self.policy(torch.cat(features, dim=1).unflatten(1, self.policy.mean.shape)),)

    def describe_outputs(self, output_count: int) -> dict[str, str]:
        return {"action": "As the environment takes it."}

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        mean, scale = self.policy.mean.flatten(), self.policy.scale.flatten()
        features = mean + scale * torch.randn(row_count, len(mean))
        leaves = list(self.leaves.values())
        parts = features.split([spaces.flatdim(leaf) for leaf in leaves], dim=1)
        return list(map(_sample_leaf, leaves, parts, strict=True))


def _iterate_named_leaves(space: spaces.Space, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and the space of each leaf, in the order of `gymnasium.spaces.flatten`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield name, space
        return
    for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from _iterate_named_leaves(subspace, f"{name}.{key}")


def _flatten_leaf(space: spaces.Space, batch: Tensor) -> list[Tensor]:
    """Return the matrices that `gymnasium.spaces.flatten` concatenates, for a batch."""
    columns = batch.reshape(batch.shape[0], -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return [columns]
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    starts = np.ravel(space.start).tolist()
    return [
        encode_one_hot(columns[:, index].long() - start, count)
        for index, (start, count) in enumerate(zip(starts, counts, strict=True))
    ]


def _sample_leaf(space: Any, typical_features: Tensor) -> Tensor:
    """Return observations of one leaf. Those of a `Box` are the given features, in its dtype."""
    if isinstance(space, spaces.Box):
        return typical_features.reshape(-1, *space.shape).to(getattr(torch, str(space.dtype)))
    space = deepcopy(space)
    space.seed(int(torch.randint(2**31, ())))
    return torch.from_numpy(np.array([space.sample() for _ in typical_features]))
