"""Any function of a model as its fitness, and CMA-ES."""

import os
import random
import threading

import numpy as np
import pytest
import torch
from support import ALGORITHM_OPTIONS, assert_same_run, get_small_options, weights
from torch import nn

import deap_nets as dn
from deap_nets.executors import pool

NEED_GRADIENT = ("memetic", "baldwin", "nsga2-lamarck", "adam", "units")
QUICK = {"population": 8, "generations": 6, "processes": 1}


def distance(model):
    return (weights(model) - 0.5).square().sum()


def noisy_distance(model, seed):
    return distance(model) + np.random.default_rng(seed).normal(0, 0.01)


def minimise(fn, model=None, **options):
    return dn.evolve(model or nn.Linear(3, 1), dn.BlackBox(fn, maximize=False), **options)


@pytest.mark.parametrize("name", ALGORITHM_OPTIONS)
def test_every_search_learns_and_resumes_exactly_or_says_that_it_needs_a_gradient(name, tmp_path):
    options = get_small_options(name, batch_size=1, processes=1)
    if name in NEED_GRADIENT:
        with pytest.raises(dn.InputError, match=r"needs a (gradient|data set)"):
            minimise(noisy_distance, **options)
        return
    whole = minimise(noisy_distance, **options)
    assert whole.metrics["validation_score"] < whole.logbook[0]["validation_score"]
    minimise(noisy_distance, out=tmp_path, callback=lambda state: state.generation == 4, **options)
    box = dn.BlackBox(noisy_distance, maximize=False)
    assert_same_run(dn.resume(tmp_path, data=box, processes=1), whole)


def test_cma_is_the_default_and_learns_a_narrow_turned_valley():
    turn = torch.linalg.qr(torch.randn(6, 6)).Q * torch.logspace(0, 3, 6)[:, None]

    def valley(model):
        return (turn @ (weights(model) - 30)).square().sum()

    result = minimise(valley, nn.Linear(5, 1), population=12, processes=1)
    assert result.settings["algorithm"] == "cma"
    assert result.metrics["test_score"] == valley(result.model) < 1e-3
    assert result.predict([[0] * 5]).tolist() == [[result.model.bias.item()]]


def test_cma_with_a_diagonal_learns_and_resumes_a_large_genome(tmp_path):
    options = {"model": nn.Linear(300, 1), "generations": 80, "processes": 1}
    whole = minimise(distance, **options)
    assert whole.metrics["test_score"] < whole.logbook[0]["validation_score"] / 2
    minimise(distance, out=tmp_path, callback=lambda state: state.generation == 7, **options)
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 300 * 300 * 8
    assert_same_run(dn.resume(tmp_path, data=dn.BlackBox(distance, maximize=False)), whole)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fn", [distance, lambda _: 1, lambda model: weights(model).sum()])
def test_cma_outlasts_a_solved_a_flat_and_a_bottomless_function(fn):
    result = minimise(fn, nn.Linear(1, 1), **QUICK | {"generations": 600})
    assert np.isfinite(result.logbook.select("step_size")).all()


def test_cma_reaches_a_corner_of_its_bounds():
    result = minimise(distance, **QUICK | {"generations": 60}, bounds=(-0.2, 0.2))
    assert weights(result.model).tolist() == pytest.approx([0.2] * 4)


def test_several_scores_give_a_front():
    def both(model):
        return distance(model), -weights(model).abs().sum()

    box = dn.BlackBox(both, maximize=(False, True), names=("miss", "thrift"))
    result = dn.evolve(nn.Linear(3, 1), box, **QUICK)
    assert (result.settings["algorithm"], result.front.objectives) == ("nsga2", ["miss", "thrift"])
    assert len(result.front) > 1
    for member in result.front:
        assert member.fitness.values == pytest.approx(
            torch.stack(both(result.to_model(member))).tolist()
        )


@pytest.mark.parametrize("noise", [random.random, np.random.rand, random.Random(0).random])
def test_noise_is_noticed_so_that_luck_is_not_kept(noise):
    options = QUICK | {"algorithm": "steady-state", "generations": 20}
    assert minimise(lambda _: noise(), **options).metrics["test_score"] > 0.3
    rescored = minimise(lambda _: noise(), **options).metrics["evaluations"]
    assert rescored > 1.5 * minimise(distance, **options).metrics["evaluations"]


def test_nan_ranks_last():
    def fragile(model):
        return float("nan") if model.bias > 0.3 else distance(model)

    assert 0.25 < minimise(fragile, generations=40, processes=1).model.bias <= 0.3


def test_one_call_cannot_leave_a_trace_for_the_next():
    def meddling(model):
        score = model(torch.ones(1, 2)).item()
        model.train()(torch.arange(8.0).view(4, 2))
        model[1].weight += 1
        return score

    for first in (nn.BatchNorm1d(2), nn.Dropout(1.0)):
        toolbox = dn.make_toolbox(nn.Sequential(first, nn.Linear(2, 1)), dn.BlackBox(meddling))
        individual = toolbox.individual()
        expected = toolbox.to_model(individual)(torch.ones(1, 2)).item()
        assert toolbox.map(toolbox.evaluate, [individual] * 3) == [(expected,)] * 3


def test_an_error_reaches_the_user_and_the_run_is_saved(tmp_path):
    broken = []

    def breaking(model):
        return 1 / 0 if broken else distance(model)

    def sabotage(state):
        broken.extend([True] * (state.generation == 3))

    with pytest.raises(ZeroDivisionError):
        minimise(breaking, out=tmp_path, callback=sabotage, **QUICK)
    assert dn.load_run(tmp_path).logbook[-1]["generation"] == 3
    with pytest.raises(dn.InputError, match="pass it again as data"):
        dn.resume(tmp_path)
    with pytest.raises(dn.InputError, match="not the BlackBox"):
        dn.resume(tmp_path, data=dn.BlackBox(distance))
    resumed = dn.resume(tmp_path, data=dn.BlackBox(distance, maximize=False))
    assert_same_run(resumed, minimise(distance, **QUICK))


def test_two_processes_share_the_work_and_give_the_run_of_one(tmp_path):
    def shaky(model):
        (tmp_path / str(os.getpid())).touch()
        return distance(model) * (1 + torch.rand(1) + np.random.rand() + random.random())

    assert_same_run(minimise(shaky, **QUICK), minimise(shaky, **QUICK | {"processes": 2}))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_function_that_cannot_travel_runs_here(monkeypatch):
    monkeypatch.setattr(pool, "WORKER_STARTUP_THRESHOLD_SECONDS", -1)
    monkeypatch.setattr(pool.loky, "cpu_count", lambda: 2)
    lock = threading.Lock()

    def locked(model):
        with lock:
            return distance(model)

    with pytest.warns(UserWarning, match="uses one core"):
        assert_same_run(
            minimise(locked, **QUICK | {"processes": None}), minimise(distance, **QUICK)
        )


def test_mistakes_are_named():
    for attempt, message in [
        (lambda: minimise(lambda _: None), "must return one number"),
        (lambda: minimise(lambda _: (1, 2)), "must return one number"),
        (lambda: minimise(distance, "linear"), "Pass a module"),
        (lambda: minimise(lambda _: float("nan")), "Every individual scored NaN"),
        (lambda: dn.BlackBox(distance, maximize="max"), "True, False"),
    ]:
        with pytest.raises(dn.InputError, match=message):
            attempt()
