"""Built-in metrics, objectives that see inputs or genes, and constraints."""

import numpy as np
import pytest
import torch
from deap import tools
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import ALGORITHM_OPTIONS, get_small_options, mark_slow, weights
from torch import nn

import deap_nets as dn
from deap_nets.problems import metrics

SCIKIT_LEARN = {
    "f1": lambda y, p, **weighted: sk.f1_score(
        y, p.argmax(1), average="binary" if p.shape[1] == 2 else "macro", **weighted
    ),
    "balanced-accuracy": lambda y, p, **weighted: sk.balanced_accuracy_score(
        y, p.argmax(1), **weighted
    ),
    "auc": lambda y, p, **weighted: sk.roc_auc_score(
        y, p[:, 1] if p.shape[1] == 2 else p, multi_class="ovr", **weighted
    ),
}


@pytest.mark.parametrize("name", SCIKIT_LEARN)
@settings(max_examples=20, deadline=None)
@given(seed=st.integers(0, 2**32), classes=st.integers(2, 5), is_weighted=st.booleans())
def test_a_metric_is_scikit_learns(name, seed, classes, is_weighted):
    rng = np.random.default_rng(seed)
    y = np.append(np.arange(classes), rng.integers(classes, size=20))
    logits = torch.tensor(rng.normal(size=(3, 6, classes))[:, rng.integers(6, size=len(y))])  # ties
    counts = rng.uniform(0.1, 3, len(y)) if is_weighted else np.ones(len(y))
    ours = getattr(metrics, name.replace("-", "_"))(logits, torch.tensor(y), torch.tensor(counts))
    theirs = [SCIKIT_LEARN[name](y, p.numpy(), sample_weight=counts) for p in logits.softmax(dim=2)]
    assert ours.tolist() == pytest.approx(theirs)


def test_a_batch_that_lacks_a_class_has_a_score():
    logits, y, ones = torch.eye(3)[None, [0, 1, 1]], torch.tensor([0, 0, 1]), torch.ones(3).double()
    assert metrics.f1(logits, y, ones).item() == pytest.approx(2 / 3)
    assert metrics.balanced_accuracy(logits, y, ones).item() == 0.75
    assert metrics.auc(logits, y, ones).item() == 0.75
    assert metrics.auc(logits, 0 * y, ones).item() == 0.5


@pytest.mark.parametrize("name", SCIKIT_LEARN)
@pytest.mark.parametrize("algorithm", ["ga", "memetic"])
def test_a_run_learns_a_metric_and_reports_it(name, algorithm, blobs):
    result = dn.evolve("linear", blobs, objectives=[name], algorithm=algorithm, generations=15)
    x, y = blobs.test
    expected = SCIKIT_LEARN[name](y, result.scores(x).double().softmax(dim=1).numpy())
    assert result.metrics[f"test_{name}"] == pytest.approx(expected)
    assert result.metrics[f"train_{name}"] > 0.75


def test_metrics_of_one_output_and_of_several_labels(blobs):
    x = blobs.train.x
    for y, outputs in [(x[:, 0] > 0, 1), (x[:, :3] > 0, 3)]:
        data = dn.load_data((x, y))
        result = dn.evolve(nn.Linear(5, outputs), data, objectives=["f1", "auc"], generations=2)
        logits, y = result.outputs(data.train.x).squeeze(1), data.train.y
        f1 = sk.f1_score(y, logits > 0, average="binary" if outputs == 1 else "macro")
        assert result.metrics["train_f1"] == pytest.approx(f1)
        assert result.metrics["train_auc"] == pytest.approx(sk.roc_auc_score(y, logits))


@pytest.mark.parametrize("algorithm", ["ga", "memetic"])
def test_mae_fits_the_median(algorithm):
    x = np.random.default_rng(0).normal(size=(400, 2))
    data = dn.load_data((x, 1000 * (x[:, 0] + 10 * (np.arange(400) % 8 == 0))))
    result = dn.evolve("linear", data, objectives=["mae"], algorithm=algorithm, generations=100)
    expected = sk.mean_absolute_error(data.test.y, result.predict(data.test.x))
    assert result.metrics["test_mae"] == pytest.approx(expected, rel=1e-5)
    assert abs(result.predict([[0, 0]]).item()) < 200  # the mean is 1,250


@pytest.mark.parametrize("batch_size", [None, 32])
def test_an_objective_gets_raw_inputs_and_real_weights(batch_size, blobs):
    def mismatch(outputs, targets, inputs, genes):
        return (inputs @ genes[:15].view(3, 5).T + genes[15:] - outputs).abs().max()

    x = blobs.train.x * 3 + 10
    x[5, 0] = 1e4  # an outlier
    data = dn.Dataset(train=(x, blobs.train.y), validation=(x[10:], blobs.train.y[10:]))
    objectives, states = ["loss", dn.Objective(mismatch)], []
    options = get_small_options("ga", objectives=objectives, batch_size=batch_size)
    result = dn.evolve("linear", data, callback=states.append, **options)
    assert max(each.fitness.values[1] for s in states for each in s.population) < 1e-3
    assert result.metrics["validation_mismatch"] < 1e-3


def test_a_first_parameter_named_inputs_still_gets_the_outputs(blobs):
    def focal(inputs, targets):
        return nn.functional.cross_entropy(inputs, targets)

    result = dn.evolve("linear", blobs, objectives=[dn.Objective(focal), "loss"], generations=1)
    assert result.metrics["test_focal"] == pytest.approx(result.metrics["test_loss"])


def test_an_objective_by_row_gets_its_inputs(blobs):
    def first_column(outputs, targets, inputs):
        return inputs[:, 0] + 0 * outputs[:, 0]

    objectives = [dn.Objective(first_column, per_row=True), "nonzeros"]
    toolbox = dn.make_toolbox("linear", blobs, objectives=objectives)
    population = toolbox.population(n=2)
    population[1][:5] = 0
    mean = blobs.train.x[:, 0].mean().item()
    assert np.allclose(toolbox.map(toolbox.evaluate, population), [(mean, 18), (mean, 13)])


def share_of_first_class(outputs, targets):
    return outputs.softmax(dim=1)[:, 0].mean()


@pytest.mark.parametrize(
    "name", mark_slow(ALGORITHM_OPTIONS, quick=["ga", "units", "adam", "memetic"])
)
def test_the_returned_model_keeps_to_a_constraint(name, blobs):
    limit = dn.Objective(share_of_first_class, at_most=0.3)  # the best model has a third
    objectives = ["loss", *["sum-of-squares"] * ("nsga2" in name), limit]
    options = get_small_options(name, objectives=objectives, batch_size=None, generations=25)
    options |= {"lr": 0.1} if name == "adam" else {"population": 16}
    if name == "units":
        with pytest.raises(dn.InputError, match="no constraint"):
            dn.evolve("linear", blobs, **options)
        del options["algorithm"]
    result = dn.evolve("linear", blobs, **options)
    for model in [result.model, *map(result.to_model, result.front)]:
        assert share_of_first_class(model(blobs.train.x), None) <= 0.3 + 1e-6
    assert result.metrics["train_share_of_first_class"] <= 0.3 + 1e-6
    assert max(result.logbook.select("train_loss")) < 100
    assert bool(result.front) == ("nsga2" in name)


def test_deap_ranks_feasible_first_and_then_by_violation(blobs):
    limit = dn.Objective("sum-of-squares", at_least=1, at_most=4)
    toolbox = dn.make_toolbox("linear", blobs, objectives=["accuracy", limit])
    sizes = [100, 0.5, 2, 5]
    population = [dn.Individual(np.full(18, (size / 18) ** 0.5)) for size in sizes]
    for each in population:
        each.fitness.values = toolbox.evaluate(each)
    assert [sizes[population.index(each)] for each in tools.selBest(population, 4)] == [
        2,
        5,
        0.5,
        100,
    ]


def test_a_constraint_alone_goes_with_the_loss_and_resumes(blobs, tmp_path):
    options = {"objectives": [dn.Objective("sum-of-squares", at_most=1)], "generations": 60}
    dn.evolve("linear", blobs, out=tmp_path, callback=lambda s: s.generation == 5, **options)
    result = dn.resume(tmp_path, data=blobs, objectives=options["objectives"])
    assert 0.5 < weights(result.model).square().sum() <= 1 + 1e-5
    assert result.metrics["train_loss"] < 0.6


@pytest.mark.parametrize("name", ["ga", "nsga2"])
def test_a_constraint_that_nothing_meets_is_reported(name, blobs):
    objectives = ["loss", "sum-of-squares", dn.Objective("accuracy", at_least=2)]
    with pytest.warns(UserWarning, match="No model met the constraints"):
        result = dn.evolve("linear", blobs, **get_small_options(name, objectives=objectives))
    assert not result.front
    assert result.metrics["train_accuracy"] > 0.5


@pytest.mark.parametrize(
    "limits", [{"at_most": "low"}, {"at_most": 1, "at_least": 2}, {"at_least": np.nan}]
)
def test_wrong_limits_are_refused(limits):
    with pytest.raises(dn.InputError, match="Limits must be numbers"):
        dn.Objective("loss", **limits)
