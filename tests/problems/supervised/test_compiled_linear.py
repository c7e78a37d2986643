"""A small minibatch gets the same softmax-l2 score from the compiled kernel as from torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deap_nets as dn

MODELS = {
    "linear": lambda: nn.Linear(20, 3),
    "no bias": lambda: nn.Linear(20, 3, bias=False),
    "frozen first layer": lambda: nn.Sequential(
        nn.Linear(20, 7).requires_grad_(False), nn.Tanh(), nn.Linear(7, 3)
    ),
    "two layers": lambda: nn.Sequential(nn.Linear(20, 3), nn.Linear(3, 3)),
}


def create_toolbox(model, scale=1):
    x = scale * torch.randn(60, 20, generator=torch.Generator().manual_seed(0))
    y = torch.arange(60) % 3
    data = dn.Dataset(train=(x[:45], y[:45]), validation=(x[45:], y[45:]))
    return dn.make_toolbox(model, data, objectives=["softmax-l2"], batch_size=16), data.train


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("name", MODELS)
def test_minibatch_scores_match_the_models_outputs(name, scale):
    torch.manual_seed(0)
    toolbox, (x, y) = create_toolbox(MODELS[name](), scale)
    population, rows = toolbox.population(n=4), toolbox.evaluator.batch.rows(len(y))
    scores = toolbox.map(toolbox.evaluate, population)
    for individual, (score,) in zip(population, scores, strict=True):
        errors = toolbox.to_model(individual)(x[rows]).softmax(dim=1) - F.one_hot(y[rows], 3)
        assert score == pytest.approx(errors.square().sum(dim=1).mean().item(), rel=1e-3)


def test_a_nan_gene_gets_the_worst_score():
    toolbox, _ = create_toolbox(MODELS["linear"]())
    individual = toolbox.individual()
    individual[5] = np.nan
    assert toolbox.evaluate(individual) == (np.inf,)
