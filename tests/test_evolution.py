import gc
import signal
import tracemalloc

import numpy as np
import pytest
import torch
from deap import algorithms, tools
from sklearn import datasets
from sklearn.metrics import f1_score
from support import OwnNet, assert_same_run, get_small_options, mark_slow, weights
from torch import nn

import deap_nets as dn
from deap_nets.presets import PRESETS


def test_the_defaults_learn_digits(digits):
    assert dn.evolve(nn.Linear(64, 10), digits).metrics["test_accuracy"] >= 0.94


def test_the_defaults_learn_an_unscaled_table_without_rescaling_it():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    result = dn.evolve(nn.Linear(30, 2), dn.load_data((x, y)), generations=200)
    assert (result.model(torch.tensor(x).float()).argmax(1).numpy() == y).mean() > 0.96


def test_the_defaults_fit_a_regression_of_large_numbers():
    x = np.random.default_rng(0).normal(size=(300, 4))
    y = x @ [3e4, -2e4, 0, 1e4] + 2e5
    result = dn.evolve(nn.Linear(4, 1), dn.load_data((x, y)), generations=400)
    assert result.metrics["test_r2"] > 0.99
    np.testing.assert_allclose(result.predict(x), y, rtol=0.05)


@pytest.mark.slow
def test_es_trains_a_heaviside_net(digits):
    result = dn.evolve("heaviside", digits, algorithm="es", hidden=[32], generations=500)
    assert result.metrics["test_accuracy"] > 0.88


def test_a_warm_start_evolves_a_metric_and_is_never_worse_on_validation(digits):
    trained = dn.evolve(OwnNet(), digits, algorithm="adam", generations=10, lr=0.01).model

    def macro_f1(outputs, targets):
        return f1_score(targets, outputs.argmax(1), average="macro")

    objective = dn.Objective(macro_f1, maximize=True)
    result = dn.evolve(
        trained,
        digits,
        objectives=[objective],
        init="model",
        parameters="out",
        population=8,
        generations=5,
    )
    start = macro_f1(trained(digits.validation.x), digits.validation.y)
    assert result.logbook[0]["validation_macro_f1"] == pytest.approx(start)
    assert result.metrics["validation_macro_f1"] >= start
    assert torch.equal(weights(result.model.hidden), weights(trained.hidden))


@pytest.mark.parametrize(
    ("name", "owner", "function"),
    [
        *(
            (name, algorithms, "eaMuPlusLambda")
            for name in ("ga", "generational", "memetic", "nsga2")
        ),
        *((name, algorithms, "eaGenerateUpdate") for name in ("pso", "es")),
        ("nsga2", tools, "selNSGA2"),
    ],
)
def test_each_generation_calls_the_stock_deap_function(name, owner, function, blobs, monkeypatch):
    calls, original = [], getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *a, **k: calls.append(1) or original(*a, **k))
    dn.evolve("linear", blobs, **get_small_options(name))
    assert len(calls) == 10


def test_survival_rules(blobs):
    def get_best_loss_changes(**options):
        settings = {"population": 6, "generations": 30, "mutation_size": 1, "log_every": 1}
        return np.diff(
            dn.evolve("linear", blobs, **settings, **options).logbook.select("train_loss")
        )

    assert (get_best_loss_changes(algorithm="steady-state") <= 0).all()
    assert (get_best_loss_changes(algorithm="generational") <= 0).all()
    assert (get_best_loss_changes(algorithm="generational", elites=0) > 0).any()


@pytest.mark.parametrize("name", ["ga", "memetic", "pso", "es", "adam", "ring"])
def test_weights_stay_within_the_bounds(name, blobs):
    result = dn.evolve("linear", blobs, **get_small_options(name, bounds=(-0.1, 0.2)))
    assert (
        np.float32(-0.1)
        <= weights(result.model).min()
        <= weights(result.model).max()
        <= np.float32(0.2)
    )


def test_refined_gray_genes_stay_on_the_grid(blobs):
    result = dn.evolve(
        "linear", blobs, **get_small_options("memetic", encoding="gray", bits=8, bounds=(-1, 1))
    )
    levels = (weights(result.model) + 1) / 2 * 255
    assert (levels - levels.round()).abs().max() < 1e-3


@pytest.mark.parametrize("name", mark_slow(["ring", "champions"], quick=["champions"]))
def test_islands_do_not_depend_on_the_number_of_processes(name, digits):
    assert_same_run(
        *(dn.evolve("mlp", digits, **get_small_options(name, processes=n)) for n in (1, 2))
    )


def test_the_blog_preset_runs_its_recipe(blobs):
    states = []
    result = dn.evolve("linear", blobs, preset="blog", generations=2, callback=states.append)
    per_round = 4 * 4 * 10 * 6
    assert result.metrics["evaluations"] == 16 + 2 * (per_round + 1)
    assert np.abs(result.arrays["frames"][0]).max() <= 1 / 784
    assert all(each == states[-1].best for each in states[-1].population)
    assert result.arrays["frame_generations"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "blog"])
def test_options_override_a_preset(preset, blobs):
    result = dn.evolve(nn.Linear(5, 3), blobs, preset=preset, generations=2)
    assert (result.settings["algorithm"], result.metrics["generations"]) == (
        PRESETS[preset]["algorithm"],
        2,
    )


def test_the_front_and_its_members(blobs):
    options = {"algorithm": "nsga2", "population": 30, "generations": 40}
    result = dn.evolve("linear", blobs, objectives=["loss", "sum-of-squares"], **options)
    front, rows = result.front, result.front.rows()
    assert len(front) > 3
    assert not any(a.fitness.dominates(b.fitness) for a in front for b in front)
    assert result.logbook[-1]["hypervolume"] > result.logbook[0]["hypervolume"]
    assert front.most_accurate().validation["accuracy"] == max(
        row["validation_accuracy"] for row in rows
    )
    budget = np.median([row["train_sum-of-squares"] for row in rows])
    for member in (front.knee(), front.best_within(budget)):
        model, (x, y) = result.to_model(member), blobs.validation
        assert (model(x).argmax(1) == y).float().mean() == pytest.approx(
            member.validation["accuracy"]
        )
    assert weights(model).square().sum() <= budget * 1.0001
    with pytest.raises(dn.InputError, match="least sum of squares"):
        front.best_within(0)


def test_the_hypervolume_counts_weights_that_have_grown(digits):
    options = {"algorithm": "nsga2", "crossover": "sbx", "population": 4, "generations": 3}
    result = dn.evolve("linear", digits, steps=20, **options)
    first, *_, last = result.logbook
    assert last["train_sum-of-squares"] > 2 * first["train_sum-of-squares"]
    assert last["hypervolume"] > 3 * first["hypervolume"]


@pytest.mark.parametrize(
    ("name", "unused_option"),
    [
        ("adam", {"population": 5}),
        ("steady-state", {"mutation_size": 0.5}),
        ("steady-state", {"bits": 8}),
        ("steady-state", {"elites": 2}),
        ("generational", {"mutation_eta": 5}),
        ("gray", {"crossover_eta": 5}),
        ("gray", {"mutation": "masked"}),
        ("champions", {"migrants": 2}),
    ],
)
def test_an_unused_option_warns_and_changes_nothing(name, unused_option, blobs):
    with pytest.warns(UserWarning, match=f"{next(iter(unused_option))} has no effect with"):
        given = dn.evolve("linear", blobs, **get_small_options(name, **unused_option))
    assert_same_run(given, dn.evolve("linear", blobs, **get_small_options(name)))


def test_stopping_rules(blobs):
    timed = dn.evolve("linear", blobs, algorithm="adam", time_limit=0.2)
    assert (timed.stopped, "generations" in timed.settings) == ("time limit", False)
    constant_objective = dn.Objective(lambda *_: 1.0)
    stalled = dn.evolve("linear", blobs, objectives=[constant_objective], population=4, patience=4)
    assert (stalled.stopped, stalled.metrics["generations"]) == ("patience", 4)


@pytest.mark.parametrize("signal_count", [1, 2])
def test_ctrl_c_keeps_the_best_model_so_far(blobs, signal_count):
    def send_interrupts(state):
        for _ in range(signal_count * (state.generation == 7)):
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    result = dn.evolve("linear", blobs, callback=send_interrupts)
    assert (result.stopped, result.metrics["generations"]) == ("interrupted", 7)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    "name", mark_slow(["ga", "steady-state", "nsga2", "pso"], quick=["steady-state"])
)
def test_memory_stays_flat_over_many_generations(name, digits):
    traced_bytes = {}

    def record_memory(state):
        if state.generation == 100:
            tracemalloc.start()
        if state.generation in (200, 500):
            gc.collect()
            traced_bytes[state.generation] = tracemalloc.get_traced_memory()[0]

    # NSGA-II's own variation scores more mutants a generation, which is slow under tracing.
    options = get_small_options(name, generations=500, population=4, log_every=20)
    options |= {"crossover": "sbx"} if name == "nsga2" else {}
    dn.evolve("linear", digits, callback=record_memory, **options)
    tracemalloc.stop()
    # The limit is a quarter of one genome a generation.
    assert traced_bytes[500] - traced_bytes[200] < 300 * 650 * 4 / 4


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(4, 3), {}, r"cannot read rows of shape \(5,\)"),
        (nn.Linear(5, 2), {}, "one output for each label"),
        (nn.Linear(5, 3).double(), {}, "float32"),
        (nn.Linear(5, 3).requires_grad_(False), {}, "no trainable"),
        (None, {}, "torch.nn.Module"),
        ("liner", {}, "Did you mean 'linear'"),
        ("cnn", {}, "needs images"),
        ("linear", {"algorithm": "neat"}, "algorithm='neat'"),
        ("linear", {"preset": "papre-ga"}, "Did you mean 'paper-ga'"),
        ("linear", {"objectives": ["los"]}, "Did you mean 'loss'"),
        ("linear", {"objectives": [len]}, "Wrap your function"),
        ("linear", {"objectives": [dn.Objective(lambda out, _: out)]}, "one number"),
        ("linear", {"generatons": 3}, "Did you mean 'generations'"),
        ("linear", {"bounds": (1, 1)}, "low < up"),
        ("linear", {"population": 1}, "population=1"),
        ("linear", {"population": 10**10}, "GB of memory"),
        ("mlp", {"hidden": [10**6, 10**6]}, "GB of memory"),
        ("linear", {"time_limit": float("nan")}, "time_limit"),
        ("linear", {"mutation": "polynomial"}, "needs bounds"),
        ("linear", {"init": "model", "bounds": (0, 0.01)}, "outside the bounds"),
        ("linear", {"parameters": ["head"]}, "Unknown trainable parameter"),
        ("linear", {"algorithm": "nsga2", "objectives": ["loss"]}, "two objectives"),
        ("linear", {"device": "cuda:99"}, "no device"),
        ("heaviside", {"algorithm": "adam"}, "No gradient"),
    ],
)
def test_invalid_input_raises_and_creates_no_directory(model, options, message, blobs, tmp_path):
    with pytest.raises(dn.InputError, match=message):
        dn.evolve(model, blobs, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
