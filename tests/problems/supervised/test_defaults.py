"""Default settings on raw tables, beside scikit-learn: a small `benchmarks/defaults.py`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import get_small_options, mark_slow, weights
from torch import nn

import deap_nets as dn
from deap_nets.genomes.whitening import fit_whitening

QUICK = {
    None: {"generations": 200},
    "ga": {"generations": 200, "batch_size": 512},
    "es": {"generations": 200, "batch_size": 512},
    "memetic": {"generations": 40},
    "adam": {"generations": 30},
}


def income(rng):
    money = rng.lognormal(10, 1, 3000)
    text = np.eye(50)[rng.integers(50, size=(3000, 6))].reshape(3000, -1)
    return np.column_stack([money, rng.integers(18, 80, 3000), text]), money > 30_000


def mistyped(rng):
    x = rng.normal(size=(1000, 20))
    y, x[7, 0] = x[:, 0] > 0, 9999
    return x, y


def among_flags(rng):
    x = np.column_stack([rng.normal(size=2000), rng.integers(2, size=(2000, 299))])
    return x, x[:, 0] > 0


def durations(rng):
    start, duration = rng.uniform(0, 10_000, 1000), rng.uniform(0, 20, 1000)
    return np.column_stack([start, start + duration]), duration > 10


def spectra(rng):
    channels, y = np.linspace(0, 1, 400), rng.integers(2, size=2000)
    bands = rng.normal(size=(2000, 8)) @ np.exp(-(((channels - rng.random((8, 1))) / 0.15) ** 2))
    peak = 0.03 * np.exp(-(((channels - 0.4) / 0.006) ** 2))
    return bands + y[:, None] * peak + rng.normal(0, 0.01, (2000, 400)), y


def scored(fitter, data):
    return fitter.fit(*map(np.float64, data.train)).score(*map(np.float64, data.test))


def run(model, data, algorithm):
    return dn.evolve(model, data, algorithm=algorithm, **QUICK[algorithm])


@pytest.mark.parametrize("algorithm", mark_slow(QUICK, quick=[None]))
@pytest.mark.parametrize(
    ("table", "least"),
    [(income, 0.94), (mistyped, 0.96), (among_flags, 0.93), (durations, 0.97), (spectra, None)],
)
def test_no_signal_is_lost(table, least, algorithm):
    data = dn.load_data(table(np.random.default_rng(0)))
    least = least or scored(LinearDiscriminantAnalysis(), data) - 0.02
    assert run("linear", data, algorithm).metrics["test_accuracy"] >= least


@pytest.mark.slow
def test_a_small_mlp_finds_a_linear_rule_in_300_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 300))
    data = dn.load_data((x, x @ rng.normal(size=300) > 0))
    assert dn.evolve("mlp", data, hidden=[8], algorithm="ga").metrics["test_accuracy"] >= 0.91


@pytest.mark.parametrize("name", ["steady-state", "generational", "islands", "pso"])
def test_the_other_searches_are_conditioned_too(name):
    data = dn.load_data(durations(np.random.default_rng(0)))
    result = dn.evolve("linear", data, algorithm=name, generations=4 if name == "islands" else 60)
    assert result.metrics["test_accuracy"] > 0.9


@pytest.mark.parametrize("algorithm", mark_slow(QUICK, quick=[None, "adam"]))
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1000, 150_000), (1e-6, 0.001)])
def test_a_regression_in_any_unit_matches_least_squares(algorithm, scale, shift):
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    data = dn.load_data((x, y * scale + shift), task="regression")
    result = run(nn.Linear(10, 1), data, algorithm)
    assert result.metrics["test_r2"] > scored(LinearRegression(), data) - 0.03
    errors = result.model(data.test.x)[:, 0] - data.test.y
    assert errors.square().mean().item() == pytest.approx(result.metrics["test_squared-error"])


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_few_validation_rows_do_not_choose_a_half_trained_regression(seed):
    data = dn.load_data(datasets.make_friedman1(250, noise=3, random_state=1), split_seed=seed)
    result = dn.evolve("linear", data, generations=200, seed=seed)
    assert result.metrics["test_r2"] > scored(LinearRegression(), data) - 0.03


def test_validation_alone_still_stops_a_regression_with_many_columns():
    data = dn.load_data(datasets.make_regression(300, 120, noise=80, random_state=1))
    result = dn.evolve("linear", data, generations=200)
    least = min(result.logbook.select("validation_squared-error"))
    assert result.metrics["validation_squared-error"] == pytest.approx(least, rel=1e-4)


def test_adams_defaults_match_scikit_learn_on_digits(digits):
    reference = scored(make_pipeline(StandardScaler(), LogisticRegression()), digits)
    assert dn.evolve("linear", digits, algorithm="adam").metrics["test_accuracy"] > reference - 0.01


@pytest.mark.parametrize("algorithm", ["ga", "adam"])
def test_a_fresh_batch_norm_gets_its_statistics(algorithm, tmp_path):
    data = dn.load_data(datasets.load_wine(return_X_y=True))
    layers = [
        nn.BatchNorm1d(13),
        nn.Linear(13, 16),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Linear(16, 3),
    ]
    model = nn.Sequential(*layers)
    result = dn.evolve(model, data, algorithm=algorithm, out=tmp_path, **QUICK[algorithm])
    assert result.metrics["test_accuracy"] > 0.94
    torch.testing.assert_close(result.model[0].running_var, data.train.x.var(dim=0, correction=0))
    assert (result.model[2].running_var != 1).all()
    assert (model[0].running_var == 1).all()
    assert dn.resume(tmp_path, data=data).metrics["test_loss"] == result.metrics["test_loss"]


@pytest.mark.parametrize("name", ["ga", "es", "pso", "generational", "memetic", "adam"])
def test_an_embeddings_padding_row_stays(name):
    tokens = np.random.default_rng(0).integers(6, size=(100, 4))
    model = nn.Sequential(nn.Embedding(6, 3, padding_idx=0), nn.Flatten(), nn.Linear(12, 2))
    model[0].weight.data[0] = 0.5
    result = dn.evolve(model, dn.load_data((tokens, tokens[:, 0] > 2)), **get_small_options(name))
    assert result.model[0].weight[0].tolist() == [0.5] * 3


def test_noise_reaches_every_direction_of_a_large_model(blobs):
    model = nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 3))
    problem = dn.make_toolbox(model, blobs).evaluator.problem
    zeros = np.zeros(problem.layout.size, np.float32)
    moves = [
        problem.noise.move_mean(zeros, np.arange(500) + 500 * n, np.ones(500)) for n in range(2)
    ]
    layer = moves[0][problem.layout.slices["1.weight"]].reshape(400, 400)
    assert np.linalg.matrix_rank(layer) == 400
    assert layer.std() == pytest.approx((500 / 400) ** 0.5, rel=0.02)
    assert abs(np.corrcoef(*moves)[0, 1]) < 0.05


@settings(max_examples=8)
@given(column=st.integers(0, 4), power=st.integers(-6, 6), shift=st.integers(-1000, 1000))
def test_rescaling_or_shifting_a_column_hardly_changes_the_result(blobs, column, power, shift):
    def changed(x):
        x = x.clone()
        x[:, column] = (x[:, column] + shift) * 10.0**power
        return x

    other = blobs.with_inputs(changed(split.x) for split in blobs.splits.values())
    a, b = (dn.evolve("linear", data, generations=40, population=20) for data in (blobs, other))
    assert b.metrics["test_loss"] == pytest.approx(a.metrics["test_loss"], abs=0.02)


@given(st.integers(2, 30), st.integers(1, 30), st.integers(0, 99))
def test_whitening_keeps_each_direction_in_which_rows_vary(rows, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, columns, generator=generator) * 10.0 ** torch.arange(columns).remainder(7)
    white = fit_whitening(x, None, centre=True, clip=False, keep_null_space=False).apply(x)
    assert torch.linalg.matrix_rank(white, rtol=1e-4) == min(rows - 1, columns)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Flatten(), nn.Linear(12, 2)], (3, 4)),
        ([nn.Linear(4, 3, bias=False), nn.Tanh(), nn.Flatten(), nn.Linear(9, 2)], (3, 4)),
        ([nn.Conv1d(3, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(6, 2)], (3, 4)),
        ([nn.Conv2d(2, 2, 3, padding=1), nn.Flatten(), nn.Linear(18, 2)], (2, 3, 3)),
    ],
)
def test_conditioned_scores_are_those_of_the_real_model_which_can_be_encoded(layers, shape):
    x, y = 50 * torch.rand(80, *shape) + 20, 300 * torch.randn(80, 2) + 1000
    model, data = nn.Sequential(*layers), dn.Dataset(train=(x, y), validation=(x, y))
    toolbox = dn.make_toolbox(
        model, data, conditioning=True, init="model", objectives="squared-error"
    )
    own, mutant = toolbox.population(n=2)
    assert toolbox.evaluator.problem.codec.whitening is not None
    torch.testing.assert_close(weights(toolbox.to_model(own)), weights(model), atol=2e-3, rtol=0)
    expected = (toolbox.to_model(mutant)(x) - y).square().mean().item()
    assert toolbox.evaluate(mutant)[0] == pytest.approx(expected, rel=1e-4)
