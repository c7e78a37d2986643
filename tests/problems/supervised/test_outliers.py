"""Rows with an extreme input are learned if their labels agree, and do no harm if they do not."""

import numpy as np
import pytest
import torch

import deap_nets as dn


def generate_transactions(rng, row_count, large_amount):
    """Return 2% frauds, of which a quarter differ from other rows only in their amount."""
    x = np.column_stack([rng.normal(50, 15, row_count), rng.normal(size=(row_count, 5))])
    is_fraud, is_large = np.arange(row_count) % 50 == 0, np.arange(row_count) % 200 == 0
    x[is_fraud & ~is_large, 1] += 4
    x[is_large, 0] = rng.uniform(large_amount, 2.5 * large_amount, is_large.sum())
    return x, is_fraud


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "large_amount"), [(None, 2000), (None, 2e6), ("adam", 2000), ("ga", 2000)]
)
def test_the_largest_frauds_are_detected(algorithm, large_amount):
    rng = np.random.default_rng(0)
    data = dn.load_data(generate_transactions(rng, 4000, large_amount))
    generations = 15 if algorithm == "adam" else 200
    result = dn.evolve("mlp", data, algorithm=algorithm, generations=generations, batch_size=256)
    x, _ = generate_transactions(rng, 20_000, large_amount)
    assert np.mean(result.predict(x[x[:, 0] >= large_amount])) > 0.9
    assert result.metrics["test_accuracy"] > 0.98


@pytest.mark.parametrize("algorithm", [None, "ga"])
@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_mistyped_cell_that_contradicts_its_label_is_harmless_and_counted(split, algorithm):
    x = np.random.default_rng(0).normal(size=(3, 400, 5))
    y, index = x[:, :, 0] > 0, int(split == "validation")
    x[index, np.argmin(y[index]), 0] = 9999
    data = dn.Dataset(train=(x[0], y[0]), validation=(x[1], y[1]), test=(x[2], y[2]))
    result = dn.evolve("linear", data, algorithm=algorithm, generations=200)
    assert result.metrics["test_accuracy"] > 0.97
    assert f"1 {split}" in repr(result)


@pytest.mark.parametrize("algorithm", [None, "ga"])
def test_a_sentinel_for_missing_values_in_a_tenth_of_the_rows_is_harmless(algorithm):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 10))
    data = dn.load_data((np.where(rng.random(x.shape) < 0.01, -999, x), x.sum(axis=1) > 0))
    result = dn.evolve("linear", data, algorithm=algorithm, generations=200, batch_size=512)
    assert result.metrics["test_accuracy"] > 0.9


def test_a_class_of_outliers_is_learned():
    x, y = np.random.default_rng(0).normal(size=(1000, 4)), np.arange(1000) % 40 == 0
    x[y, 2] += 5000
    result = dn.evolve("linear", dn.load_data((x, y)), algorithm="ga", generations=200)
    assert result.metrics["test_accuracy"] == 1


@pytest.mark.parametrize("objectives", [["accuracy"], ["loss", dn.Objective("loss", at_most=1e9)]])
def test_metrics_and_constraints_count_outliers_in_full(objectives):
    x, y = generate_transactions(np.random.default_rng(0), 2000, 2000)
    data = dn.load_data((x, y))
    toolbox = dn.make_toolbox("linear", data, conditioning=True, objectives=objectives, seed=0)
    individual = toolbox.individual()
    outputs = toolbox.to_model(individual)(data.train.x).detach()
    expected = {
        "accuracy": (outputs.argmax(dim=1) == data.train.y).double().mean(),
        "loss": torch.nn.functional.cross_entropy(outputs, data.train.y),
    }[objectives[0]]
    assert toolbox.evaluate(individual)[0] == pytest.approx(float(expected), rel=1e-4)
