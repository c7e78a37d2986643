"""NSGA-II's own variation, pruning, and the memetic algorithm that tunes itself."""

import copy

import moocore
import numpy as np
import pytest
import torch
from deap import tools
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from support import assert_same_run, compute_plain_loss, weights
from torch import nn
from torch.nn.utils import prune

import deap_nets as dn

LOSS_AND_SIZE = {"algorithm": "nsga2", "objectives": ["loss", "sum-of-squares"]}
PRUNING = {"algorithm": "nsga2", "encoding": "mask", "population": 30}


def compute_accuracy(model, split):
    return (model(split.x).argmax(dim=1) == split.y).float().mean().item()


@pytest.fixture(scope="module")
def trained(digits):
    options = {"algorithm": "adam", "lr": 0.003, "conditioning": False, "generations": 30}
    return dn.evolve("mlp", digits, hidden=[32], **options).model


@pytest.mark.slow
@pytest.mark.parametrize(("refinement", "share"), [({}, 0.9), ({"steps": 5}, 0.99)])
def test_the_front_is_that_of_a_sweep_of_weight_decay(refinement, share, digits):
    x, y, sweep_points = digits.train.x.flatten(1), digits.train.y, []
    for c in np.logspace(-4, 0, 12):
        fitted = LogisticRegression(alpha=1 / c, max_iter=200).fit(x, y)
        loss = nn.functional.cross_entropy(torch.tensor(fitted.decision_function(x)), y)
        sweep_points.append([loss, (fitted.coef_**2).sum() + (fitted.intercept_**2).sum()])
    options = {"population": 40, "generations": 60, **LOSS_AND_SIZE, **refinement}
    result = dn.evolve("linear", digits, **options)
    models = list(map(result.to_model, result.front))
    front_points = [
        [compute_plain_loss(each, digits.train), weights(each).square().sum()] for each in models
    ]
    assert np.allclose(
        front_points, [each.fitness.values for each in result.front], rtol=1e-3, atol=1e-6
    )
    actual, expected = (
        moocore.hypervolume(np.array(p), ref=[np.log(10), 100])
        for p in (front_points, sweep_points)
    )
    assert actual > share * expected


@pytest.mark.slow
def test_the_default_pair_returns_useful_probabilities(digits):
    result = dn.evolve("linear", digits, algorithm="nsga2", population=30, generations=60)
    assert result.front.most_accurate().validation["accuracy"] > 0.92
    assert compute_plain_loss(result.model, digits.test) < 0.3
    assert result.metrics["validation_accuracy"] == pytest.approx(
        compute_accuracy(result.model, digits.validation)
    )


def test_the_survivors_are_those_of_deap(blobs, monkeypatch):
    options = {"population": 10, "generations": 20, **LOSS_AND_SIZE}
    correct_loss = dn.evolve("linear", blobs, **options).logbook[-1]["train_loss"]
    monkeypatch.setattr(tools, "selNSGA2", lambda everyone, k, nd: tools.selWorst(everyone, 1) * k)
    assert dn.evolve("linear", blobs, **options).logbook[-1]["train_loss"] > 2 * correct_loss


def test_a_front_of_many_rows_is_scored_on_all_of_them():
    x = np.random.default_rng(0).normal(size=(8000, 3))
    data = dn.load_data((x, 500 + 100 * x[:, 0]))
    result = dn.evolve("linear", data, algorithm="nsga2", population=20, generations=30)
    for member in result.front:
        errors = result.to_model(member)(data.train.x).flatten() - data.train.y.flatten()
        assert member.fitness.values[0] == pytest.approx(errors.square().mean().item(), rel=1e-2)
    assert result.metrics["test_r2"] > 0.95


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Linear(6, 2), (6,)),
        (nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2)), (6,)),
        (nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(6, 2)), (2, 3)),
    ],
)
def test_norms_are_those_of_the_real_weights(model, shape):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(200, 6)) * np.logspace(-2, 2, 6) + 5).reshape(-1, *shape)
    data = dn.load_data((x, rng.normal([3, -40], [1, 20], (200, 2))))
    toolbox = dn.make_toolbox(model, data, conditioning=True, seed=0)
    codec, genomes = toolbox.evaluator.problem.codec, np.array(toolbox.population(n=3))
    sizes = np.square(codec.to_weights(genomes)).sum(axis=1)
    assert codec.norms.compute_sums_of_squares(genomes) == pytest.approx(sizes, rel=1e-3)
    shrunk = codec.norms.project(genomes, sizes * [2, 0.5, 1e-4])
    assert np.square(codec.to_weights(shrunk)).sum(axis=1) == pytest.approx(
        sizes * [1, 0.5, 1e-4], rel=0.03
    )


@pytest.mark.parametrize(("refinement", "gain"), [({}, 0.05), ({"steps": 5}, 0.3)])
def test_pruning_beats_magnitude_pruning(refinement, gain, trained, digits):
    before, baseline = weights(trained), copy.deepcopy(trained)
    layers = [(baseline[1], "weight"), (baseline[3], "weight")]
    prune.global_unstructured(layers, prune.L1Unstructured, amount=0.9)
    result = dn.evolve(
        trained, digits, generations=15 if refinement else 60, **PRUNING, **refinement
    )
    member = result.front.best_within(nonzeros=len(before) / 10)
    model = result.to_model(member)
    assert compute_accuracy(model, digits.test) > compute_accuracy(baseline, digits.test) + gain
    kept = weights(model) != 0
    assert kept.sum() == member.fitness.values[1] <= len(before) / 10
    assert torch.equal(weights(model)[kept], before[kept]) == (not refinement)
    assert torch.equal(weights(trained), before)


@pytest.mark.parametrize("changes", [{}, {"steps": 2}, {"algorithm": "steady-state"}])
def test_pruning_resumes_with_the_weights_that_it_removed(changes, trained, digits, tmp_path):
    options = {**PRUNING, "population": 8, "generations": 6, "log_every": 1, **changes}
    options["objectives"] = ["nonzeros", "loss"]  # so that the saved model is a pruned one
    dn.evolve(trained, digits, out=tmp_path, callback=lambda s: s.generation == 3, **options)
    resumed, uninterrupted = dn.resume(tmp_path), dn.evolve(trained, digits, **options)
    assert_same_run(resumed, uninterrupted)
    assert resumed.front == uninterrupted.front


@pytest.mark.parametrize("option", [{"init": "fresh"}, {"conditioning": True}, {"bounds": (-9, 9)}])
def test_a_mask_refuses_what_would_change_the_weights(option, trained, digits):
    with pytest.raises(dn.InputError, match="The mask encoding"):
        dn.evolve(trained, digits, **PRUNING, **option)


@pytest.fixture(scope="module")
def many_rows():
    shape = {"n_features": 60, "n_informative": 50, "n_classes": 4, "random_state": 0}
    return dn.load_data(make_classification(9000, **shape))


@pytest.mark.parametrize("options", [PRUNING, {"algorithm": "nsga2", "init": "model"}])
def test_a_front_on_many_rows_keeps_its_most_accurate_member(options, many_rows):
    dense = dn.evolve("mlp", many_rows, hidden=[16], algorithm="adam", generations=5).model
    result = dn.evolve(dense, many_rows, **options | {"population": 12}, generations=15)
    best = result.logbook.select("train_accuracy")
    assert best == sorted(best)
    assert best[-1] == pytest.approx(compute_accuracy(dense, many_rows.train), abs=0.02)


@pytest.mark.parametrize("limits", [[], [dn.Objective("accuracy", at_least=0.4)]])
def test_a_front_on_many_rows_resumes_and_is_scored_on_all(limits, many_rows, tmp_path):
    options = {"algorithm": "nsga2", "population": 8, "generations": 6, "log_every": 1}
    options["objectives"] = objectives = ["loss", "sum-of-squares", *limits]
    dn.evolve("linear", many_rows, out=tmp_path, callback=lambda s: s.generation == 3, **options)
    resumed = dn.resume(tmp_path, data=many_rows, **({"objectives": objectives} if limits else {}))
    assert_same_run(resumed, dn.evolve("linear", many_rows, **options))
    assert resumed.front
    for member in resumed.front:
        model = resumed.to_model(member)
        assert member.fitness.values[0] == pytest.approx(
            compute_plain_loss(model, many_rows.train), 1e-4
        )
        assert not limits or compute_accuracy(model, many_rows.train) >= 0.4


def test_best_within_any_objective(trained, digits):
    front = dn.evolve(trained, digits, generations=5, **PRUNING).front
    rows = [(each.validation["accuracy"], each.validation["nonzeros"]) for each in front]
    small = front.best_within(500)
    assert small is front.best_within(nonzeros=500) is front.best_within(500, "nonzeros")
    assert small.validation["accuracy"] == max(score for score, size in rows if size <= 500)
    accurate = front.best_within(accuracy=0.8).validation
    assert accurate["nonzeros"] == min(size for score, size in rows if score >= 0.8)
    assert np.square(front.best_within(sum_of_squares=80)).sum() <= 80
    with pytest.raises(dn.InputError, match="highest accuracy"):
        front.best_within(accuracy=2)
    with pytest.raises(dn.InputError, match="Did you mean 'nonzeros'"):
        front.best_within(nonzero=5)


def test_each_individual_learns_at_its_own_rate(blobs):
    toolbox = dn.make_toolbox("linear", blobs, seed=0)
    start = toolbox.individual()
    slow, fast = toolbox.clone(start), toolbox.clone(start)
    fast.lr_factor = 3
    dn.lamarckian(toolbox.map, steps=1, lr=0.01)(toolbox.evaluate, [slow, fast])
    assert np.abs(slow.genes - start.genes) == pytest.approx(0.01, rel=1e-3)
    assert fast.genes - start.genes == pytest.approx(3 * (slow.genes - start.genes), rel=1e-3)


def test_memetic_finds_the_weight_decay_that_the_data_needs():
    def get_final_decay(noise):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(300, 60))
        data = dn.load_data((x, x.mean(axis=1) + noise * rng.normal(size=300)))
        result = dn.evolve("linear", data, algorithm="memetic", generations=40)
        return np.median(result.logbook.select("decay")[-10:])

    assert get_final_decay(noise=1) > 30 * get_final_decay(noise=0.001)


def test_memetic_selects_on_an_objective_without_a_gradient(blobs):
    def count_errors(outputs, targets):
        return (outputs.argmax(dim=1) != targets).sum()

    options = {"objectives": [dn.Objective(count_errors)], "algorithm": "memetic", "generations": 5}
    assert dn.evolve("linear", blobs, **options).metrics["train_accuracy"] > 0.8


@pytest.mark.parametrize("option", [{"lr": 0.01}, {"crossover": "sbx"}, {"write_back": False}])
def test_memetic_does_not_tune_what_is_given(option, blobs):
    result = dn.evolve("linear", blobs, algorithm="memetic", generations=2, **option)
    assert "decay" not in result.logbook.header
