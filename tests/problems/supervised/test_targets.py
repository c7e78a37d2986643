"""Targets and outputs mean one thing throughout a run."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from deap import algorithms, cma, tools
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import r2_score
from torch import nn

import deap_nets as dn

X = np.random.default_rng(0).normal(size=(300, 3))


@pytest.mark.parametrize("how", ["evaluate", "map", "decorated"])
def test_a_bare_individual_takes_the_toolboxs_direction(blobs, how):
    toolbox = dn.make_toolbox("linear", blobs, objectives=["accuracy"])
    if how == "decorated":
        toolbox.decorate("evaluate", tools.DeltaPenalty(lambda _: True, 0))
    if how == "evaluate":
        toolbox.register("map", map)
    strategy = cma.Strategy([0.0] * 18, 1.0)
    toolbox.register("generate", strategy.generate, dn.Individual)
    toolbox.register("update", strategy.update)
    np.random.seed(0)
    population, _ = algorithms.eaGenerateUpdate(toolbox, 20, verbose=False)
    assert tools.selBest(population, 1)[0].fitness.values[0] > 0.8


def test_scores_from_another_process_carry_their_direction(blobs):
    toolbox = dn.make_toolbox("linear", blobs, objectives=["accuracy", "loss"])
    bare = dn.Individual(np.zeros(18))
    bare.fitness.values = pickle.loads(pickle.dumps(toolbox.evaluate(toolbox.individual())))
    assert bare.fitness.weights == (1, -1)


@pytest.mark.parametrize("shape", [(300,), (300, 1)])
@pytest.mark.parametrize(
    "error",
    [
        lambda out, t: (out - t).abs().mean(),
        lambda out, t: (out[:, 0] - t).abs().mean(),
        lambda out, t: np.abs(out.numpy() - t.numpy()).mean(),
    ],
)
def test_an_own_objective_never_pairs_each_output_with_every_target(shape, error):
    data = dn.load_data((X, (X @ [1.0, -2, 3]).reshape(shape)))
    result = dn.evolve(
        nn.Linear(3, 1), data, objectives=[dn.Objective(error)], population=20, generations=80
    )
    assert result.metrics["test_r2"] > 0.99


@pytest.mark.parametrize("algorithm", [None, "ga", "adam"])
def test_a_price_and_a_rate_both_fit(algorithm):
    y = X @ [[5e4, 0], [0, 0.002], [1e4, 0.001]] + [3e5, 0.03]
    result = dn.evolve("linear", dn.load_data((X, y)), algorithm=algorithm, generations=100)
    assert (
        r2_score(y, result.model(torch.tensor(X).float()).detach(), multioutput="raw_values") > 0.99
    ).all()
    assert min(result.metrics["test_r2_0"], result.metrics["test_r2_1"]) > 0.99


def test_r2_is_the_mean_over_the_targets():
    y = np.column_stack([1e5 * X[:, 0], np.random.default_rng(1).normal(size=300)])
    data = dn.load_data((X, y))
    result = dn.evolve("linear", data, generations=50)
    expected = r2_score(data.test.y, result.predict(data.test.x))
    assert result.metrics["test_r2"] == pytest.approx(expected, abs=1e-5)
    assert expected < 0.6
    assert result.arrays["predictions"].shape == result.arrays["targets"].shape == (60, 2)


@pytest.mark.parametrize("algorithm", [None, "ga", "adam"])
@pytest.mark.parametrize("last", [nn.Identity, nn.Sigmoid])
def test_one_output_stands_for_the_second_of_two_classes(last, algorithm, tmp_path):
    x, y = load_breast_cancer(return_X_y=True)
    data, model = (
        dn.load_data((x, np.array(["bad", "good"])[y])),
        nn.Sequential(nn.Linear(30, 1), last()),
    )
    result = dn.evolve(model, data, algorithm=algorithm, generations=60, out=tmp_path)
    second = result.model(data.test.x)[:, 0].detach()
    second = second if last is nn.Sigmoid else second.sigmoid()
    assert (dn.load_run(tmp_path).predict(x) == np.array(["bad", "good"])[y]).mean() > 0.96
    np.testing.assert_allclose(result.predict_proba(data.test.x)[:, 1], second, atol=1e-4)
    expected = F.binary_cross_entropy(second, data.test.y.float()).item()
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=1e-3)


def test_a_final_softmax_is_not_applied_twice(blobs, tmp_path):
    result = dn.evolve(
        nn.Sequential(nn.Linear(5, 3), nn.Softmax(1)), blobs, generations=50, out=tmp_path
    )
    own = result.model(blobs.test.x).detach()
    np.testing.assert_allclose(dn.load_run(tmp_path).predict_proba(blobs.test.x), own, atol=1e-6)
    assert result.metrics["test_loss"] == pytest.approx(F.nll_loss(own.log(), blobs.test.y).item())


def test_the_summary_names_the_task_the_classes_and_the_search_that_ran(tmp_path):
    data = dn.load_data((X, np.where(X[:, 0] > 0, "up", "down")))
    dn.evolve("linear", data, mutation="gaussian", generations=2, out=tmp_path)
    opened = dn.load_run(tmp_path)
    assert opened.settings["algorithm"] == "steady-state"
    assert repr(opened).startswith("steady-state: ")
    assert "classification into 2 classes (down, up)" in repr(opened)
    assert "Task: regression" in repr(
        dn.evolve("linear", dn.load_data((X, X[:, 0])), generations=1)
    )
