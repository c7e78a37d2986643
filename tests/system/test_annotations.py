"""Annotations are evaluated when read, and may name what only a type checker imports."""

import inspect
from typing import TYPE_CHECKING

import pytest
import torch
from torch import nn

import deap_nets as dn

if TYPE_CHECKING:
    from torch import Tensor


class Net(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


def test_a_model_and_an_objective_with_unresolved_annotations(blobs):
    def errors(outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.argmax(dim=1) != targets).float().mean()

    result = dn.evolve(Net(5, 3), blobs, objectives=[dn.Objective(errors)], generations=20)
    assert result.metrics["train_errors"] < 0.3


def test_a_black_box_with_unresolved_annotations():
    def compute_distance(model: Net, seed: Tensor) -> Tensor:
        return (model(torch.ones(1)) - 2).abs()

    result = dn.evolve(Net(1, 1), dn.BlackBox(compute_distance, maximize=False), generations=20)
    assert result.metrics["test_score"] < 0.1


def test_a_policy_with_unresolved_annotations():
    result = dn.evolve(Net(4, 2), dn.Environment("CartPole-v1"), generations=3, processes=1)
    assert result.metrics["test_return"] > 20


@pytest.mark.parametrize("function", [dn.lamarckian, dn.Result.to_dataframe])
def test_public_signatures_can_be_read_without_their_imports(function):
    assert inspect.signature(function).parameters
