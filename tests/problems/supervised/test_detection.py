"""Ordinary models and inputs on which a naive probe would detect the wrong property."""

import numpy as np
import pytest
import torch
from sklearn.preprocessing import minmax_scale
from torch import nn

import deap_nets as dn


def test_min_max_scaled_spectra_are_not_whitened_as_images():
    rng = np.random.default_rng(0)
    channels, y = np.linspace(0, 1, 300), rng.integers(2, size=2000)
    bands = rng.normal(size=(2000, 8)) @ np.exp(-(((channels - rng.random((8, 1))) / 0.3) ** 2))
    x = bands + y[:, None] * 0.03 * np.exp(-(((channels - 0.4) / 0.006) ** 2))
    data = dn.load_data((minmax_scale(x + rng.normal(0, 0.01, x.shape)), y))
    assert dn.evolve("linear", data, generations=200).metrics["test_accuracy"] > 0.95


def test_a_small_rate_among_many_ratings_keeps_its_own_scale():
    rng = np.random.default_rng(0)
    rate = rng.integers(20, size=4000) * 1e-5
    data = dn.load_data((np.column_stack([rate, rng.integers(5, size=(4000, 300))]), rate > 9.5e-5))
    assert dn.evolve("linear", data, generations=200).metrics["test_accuracy"] > 0.9


def test_a_softmax_that_large_inputs_saturate_is_detected():
    x = np.random.default_rng(0).normal(5e7, 1e7, size=(300, 3))
    data = dn.load_data((x, x[:, 0] > x[:, 1]))
    torch.manual_seed(0)
    result = dn.evolve(nn.Sequential(nn.Linear(3, 2), nn.Softmax(dim=1)), data, generations=50)
    probabilities = result.model(data.test.x)
    expected = nn.functional.nll_loss(probabilities.log(), data.test.y).item()
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=1e-3)


def test_a_custom_objective_on_rare_nonzero_targets_is_not_broadcast():
    x = np.random.default_rng(0).normal(size=(640, 3))
    y = np.where(np.arange(640) < 5, 10 + x[:, 0], 0)
    data = dn.Dataset(train=(x, y), validation=(x, y), task="regression")
    custom = dn.Objective(lambda outputs, targets: (outputs - targets).square().mean())
    toolbox = dn.make_toolbox(nn.Linear(3, 1), data, objectives=[custom, "squared-error"], seed=0)
    score, expected = toolbox.evaluate(toolbox.individual())
    assert score == pytest.approx(expected, rel=1e-5)


def test_a_custom_objective_on_a_rare_class_is_differentiable():
    def compute_missed_probability(outputs, targets):
        return (outputs.softmax(dim=1)[:, 0] * targets).sum()

    x, y = np.random.default_rng(0).normal(size=(300, 3)), np.arange(300) >= 295
    data, objective = (
        dn.Dataset(train=(x, y), validation=(x, y)),
        dn.Objective(compute_missed_probability),
    )
    result = dn.evolve("linear", data, algorithm="adam", objectives=[objective], generations=10)
    scores = result.logbook.select(f"train_{objective.name}")
    assert scores[-1] < 0.6 * scores[0]


def test_a_warm_start_keeps_the_batch_norm_statistics_that_it_was_trained_with():
    x = np.random.default_rng(0).normal(10, 3, size=(400, 1))
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2))
    model[1].load_state_dict(
        {"weight": torch.tensor([[0.0], [5.0]]), "bias": torch.tensor([0.0, -50.0])}
    )
    result = dn.evolve(model, dn.load_data((x, x[:, 0] > 10)), init="model", generations=1)
    assert result.metrics["test_accuracy"] > 0.97
