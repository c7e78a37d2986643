"""A module that is passed without `init` keeps what it has learned."""

import pytest
import torch
from support import assert_same_run, weights
from torch import nn

import deap_nets as dn


def create_mlp(hidden=16):
    return nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))


@pytest.mark.parametrize("algorithm", [None, "ga", "steady-state", "adam"])
def test_a_trained_module_continues_and_is_never_returned_worse(algorithm, digits):
    trained = dn.evolve(create_mlp(), digits, algorithm="adam", generations=5)
    result = dn.evolve(trained.model, digits, algorithm=algorithm, generations=2)
    assert result.settings["init"] == "model"
    assert result.logbook[0]["validation_accuracy"] > 0.85
    assert result.metrics["validation_loss"] <= trained.metrics["validation_loss"] + 1e-6


def test_a_trained_module_continues_on_a_black_box_and_in_a_toolbox():
    box = dn.BlackBox(lambda model: (weights(model) - 0.2).abs().sum(), maximize=False)
    trained = dn.evolve(nn.Linear(5, 1), box, generations=30).model
    result = dn.evolve(trained, box, generations=1)
    assert result.logbook[0]["validation_score"] == pytest.approx(box.fn(trained).item())
    assert torch.equal(
        torch.tensor(dn.make_toolbox(trained, box).individual().genes), weights(trained)
    )


def test_pretrained_features_below_a_new_head_are_kept(digits):
    model = dn.evolve(create_mlp(64), digits, algorithm="adam", generations=30, lr=0.01).model
    model[2].reset_parameters()
    assert dn.evolve(model, digits, generations=1).settings["init"] == "model"


@pytest.mark.parametrize(
    "initialize", [nn.init.xavier_uniform_, nn.init.orthogonal_, nn.init.zeros_]
)
def test_an_untrained_module_trains_as_if_drawn_again(initialize, digits):
    model = create_mlp(64)
    for layer in model[::2]:
        initialize(layer.weight)
    fresh = dn.evolve(model, digits, generations=5, init="fresh")
    assert_same_run(dn.evolve(model, digits, generations=5), fresh)


def test_a_tiny_module_that_chance_can_match_is_still_never_returned_worse():
    model = nn.Linear(1, 1, bias=False).requires_grad_(True)
    nn.init.constant_(model.weight, 40.0)
    box = dn.BlackBox(lambda model: -abs(model.weight.item() - 50))
    assert dn.evolve(model, box, generations=1).metrics["test_score"] >= -10


def test_a_trained_policy_continues():
    cart = dn.Environment("CartPole-v1", max_episode_steps=50, test_seeds=3, validation_seeds=3)
    policy = dn.evolve("linear", cart, generations=5, processes=1).model
    result = dn.evolve(policy, cart, generations=1, population=4, processes=1)
    assert result.logbook[0]["validation_return"] == 50
