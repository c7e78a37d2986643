"""Every way of scoring a population gives the scores of a plain loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import compute_plain_loss, weights
from torch import nn
from zoo import FLAT, MODELS, dense, random_data

import deap_nets as dn
from deap_nets.forward.sharing import MeanProductCache
from deap_nets.genomes.layout import Layout
from deap_nets.problems.objectives import ACCURACY
from deap_nets.system.products import apply_large_linear, matmul_transposed


@pytest.mark.parametrize("memory_budget", [256, 0.002])
@pytest.mark.parametrize(("build", "shape", "path"), MODELS.values(), ids=MODELS)
def test_scores_equal_a_plain_loop(build, shape, path, memory_budget, device):
    data, model = random_data(shape), build()
    before = data.train.x.clone()
    toolbox = dn.make_toolbox(
        model, data, device=device, memory_budget=memory_budget, init="uniform", bounds=(-1, 1)
    )
    population = toolbox.population(n=7)
    scores = toolbox.map(toolbox.evaluate, population)
    expected = [compute_plain_loss(toolbox.to_model(each), data.train) for each in population]
    np.testing.assert_allclose(np.ravel(scores), expected, rtol=1e-4)
    taken = toolbox.evaluate.func.problem.network.path
    assert taken == path or (device != "cpu" and (path, taken) == ("loop", "vmap"))
    assert scores == toolbox.map(toolbox.evaluate, population)
    assert torch.equal(data.train.x, before)


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"heaviside"}))
def test_refinement_equals_separate_runs_of_adam(name, device):
    build, shape, _ = MODELS[name]
    data = random_data(shape)
    toolbox = dn.make_toolbox(build(), data, device=device, memory_budget=0.02)
    population = toolbox.population(n=3)
    models = [toolbox.to_model(each) for each in population]
    scores = dn.lamarckian(toolbox.map, steps=4, lr=0.01)(toolbox.evaluate, population)
    for model, individual, (score,) in zip(models, population, scores, strict=True):
        adam = torch.optim.Adam(model.parameters(), lr=0.01)
        for _ in range(4):
            adam.zero_grad()
            F.cross_entropy(model(data.train.x.clone()), data.train.y).backward()
            adam.step()
        torch.testing.assert_close(
            weights(toolbox.to_model(individual)), weights(model), atol=1e-4, rtol=0
        )
        assert score == pytest.approx(compute_plain_loss(model, data.train), rel=1e-4)


def test_each_objective_equals_its_formula_across_tiles(device):
    data, seen = random_data(FLAT), []

    def worst_class(outputs, targets):
        seen.append(len(outputs))
        return min((outputs.argmax(1)[targets == c] == c).float().mean().item() for c in range(3))

    names = [
        "loss",
        "softmax-l2",
        "accuracy",
        "sum-of-squares",
        dn.Objective(worst_class, maximize=True),
    ]
    toolbox = dn.make_toolbox(dense(), data, objectives=names, device=device, memory_budget=0.001)
    population, (x, y) = toolbox.population(n=3), data.train
    for individual, scores in zip(
        population, toolbox.map(toolbox.evaluate, population), strict=True
    ):
        outputs = toolbox.to_model(individual)(x).detach()
        expected = [
            F.cross_entropy(outputs, y),
            (outputs.softmax(1) - F.one_hot(y)).square().sum(1).mean(),
            (outputs.argmax(1) == y).float().mean(),
            np.square(individual.genes).sum(),
            worst_class(outputs, y),
        ]
        np.testing.assert_allclose(scores, expected, rtol=1e-5)
    assert set(seen) == {70}
    assert population[0].fitness.weights == (-1, -1, 1, -1, 1)


def test_accuracy_breaks_ties_as_argmax_does_and_fails_on_nan():
    outputs, y = torch.randint(2, (5, 200, 4)).float(), torch.randint(4, (200,))
    assert torch.equal(ACCURACY.fn(outputs, y), (outputs.argmax(2) == y).float())
    outputs[0, 3, 1] = torch.nan
    assert ACCURACY.fn(outputs, y).isnan().any(1).tolist() == [True, False, False, False, False]


def test_wide_hidden_layers_score_as_a_plain_loop():
    data = random_data(FLAT, rows=300)
    toolbox = dn.make_toolbox(dn.build_model("mlp", FLAT, 3, [200, 180]), data)
    population = toolbox.population(n=3)
    expected = [compute_plain_loss(toolbox.to_model(each), data.train) for each in population]
    np.testing.assert_allclose(np.ravel(toolbox.map(toolbox.evaluate, population)), expected, 1e-5)


def test_an_in_place_update_of_the_mean_invalidates_its_cached_product():
    cache, mean, x = MeanProductCache(), torch.randn(3, 4), torch.randn(5, 4)
    assert cache(mean, x) is cache(mean.view(3, 4), x)
    mean += 1
    torch.testing.assert_close(cache(mean, x), mean @ x.T)


def test_large_products_and_their_gradients_equal_torchs():
    a, b = torch.randn(200, 300, requires_grad=True), torch.randn(150, 300, requires_grad=True)
    ours, plain = matmul_transposed(a, b), a @ b.T
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=1e-4)
    gradients = [torch.autograd.grad(each.sin().sum(), (a, b)) for each in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


def test_a_large_frozen_layer_equals_torchs():
    layer, x = nn.Linear(2048, 4096).requires_grad_(False), torch.randn(2, 3, 2048)
    torch.testing.assert_close(apply_large_linear(x, layer.weight, bias=layer.bias), layer(x))


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans(), st.booleans()), max_size=4))
def test_module_to_vector_round_trip(layers):
    parts = [nn.Linear(width, 2, bias).requires_grad_(evolves) for width, bias, evolves in layers]
    model = nn.Sequential(*parts, nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))
    layout, before = Layout(model), {k: v.clone() for k, v in model.state_dict().items()}
    genes = torch.randn(layout.size)
    layout.write(model, genes)
    trainable = [p for p in model.parameters() if p.requires_grad]
    assert torch.equal(layout.read(model), genes)
    assert torch.equal(nn.utils.parameters_to_vector(trainable), genes)
    assert all(
        torch.equal(v, model.state_dict()[k]) for k, v in before.items() if k not in layout.shapes
    )
