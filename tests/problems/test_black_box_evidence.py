"""A black box's scores are trusted only as far as they repeat, and every call is counted."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from support import assert_same_run, weights
from torch import nn

import deap_nets as dn


def create_model():
    return nn.Linear(1, 1, bias=False)


def test_noise_is_found_although_the_first_calls_tie():
    generator, call_count = random.Random(0), 0

    def count_wins(model):
        nonlocal call_count
        call_count += 1
        return 0 if call_count <= 30 else sum(generator.random() < 0.48 for _ in range(10))

    result = dn.evolve(create_model(), dn.BlackBox(count_wins), population=8, generations=30)
    assert result.metrics["test_score"] == pytest.approx(4.8, abs=3 * 1.58 / 20**0.5)
    assert result.metrics["test_score"] % 1  # a mean, where one call gives a whole number


@pytest.mark.parametrize("algorithm", [None, "es", "steady-state"])
@pytest.mark.parametrize("drift", [-1, 1])
def test_a_drifting_score_is_compared_only_with_current_ones(algorithm, drift):
    generations = [0]

    def score(model):
        return -abs(model.weight.item() - 3) + drift * generations[-1]

    options = {"algorithm": algorithm, "population": 16, "generations": 60, "mutation_size": 0.3}
    result = dn.evolve(
        create_model(),
        dn.BlackBox(score, validation_seeds=1),
        callback=lambda state: generations.append(state.generation),
        **options,
    )
    assert result.model.weight.item() == pytest.approx(3, abs=0.1)
    assert drift > 0 or "one process" in str(result)


@pytest.mark.parametrize("algorithm", ["cma", "steady-state"])
def test_resuming_with_an_edited_function_measures_the_saved_scores_again(algorithm, tmp_path):
    options = {"algorithm": algorithm, "population": 16, "mutation_size": 0.3}
    box = dn.BlackBox(lambda model: -abs(model.weight.item() - 1))
    dn.evolve(create_model(), box, generations=5, out=tmp_path, **options)
    edited = dn.BlackBox(lambda model: -abs(model.weight.item() + 1) - 100)
    result = dn.resume(tmp_path, data=edited, generations=60)
    assert result.model.weight.item() == pytest.approx(-1, abs=0.05)


def test_resuming_at_another_gravity_measures_the_saved_score_again(tmp_path):
    def create_pendulum(gravity):
        return dn.Environment("Pendulum-v1", g=gravity, max_episode_steps=20, validation_seeds=2)

    options = {"population": 4, "generations": 2, "processes": 1}
    dn.evolve("linear", create_pendulum(0.1), out=tmp_path, **options)
    result = dn.resume(tmp_path, data=create_pendulum(100.0), generations=30, processes=1)
    assert result.metrics["best_generation"] > 2


@pytest.mark.parametrize("name", ["nonzeros", "sum-of-squares"])
def test_a_score_may_have_the_name_of_a_built_in_objective(name):
    box = dn.BlackBox(lambda model: -abs(model.weight.item() - 3), names=name)
    result = dn.evolve(create_model(), box, generations=30)
    assert result.metrics[f"test_{name}"] == pytest.approx(0, abs=1e-3)
    assert result.model.weight.item() == pytest.approx(3, abs=1e-3)


def test_a_run_on_a_mask_resumes_with_the_same_bits(tmp_path):
    model, target = nn.Linear(30, 1), torch.arange(31) % 2
    box = dn.BlackBox(lambda model: ((weights(model) != 0) == target).sum())
    options = {"encoding": "mask", "population": 8, "generations": 30, "mutation_probability": 0.2}
    dn.evolve(model, box, out=tmp_path, callback=lambda state: state.generation == 5, **options)
    assert_same_run(dn.resume(tmp_path, data=box), dn.evolve(model, box, **options))


@pytest.mark.parametrize(
    ("budget", "options"),
    [
        (40, {}),
        (40, {"algorithm": "steady-state"}),
        (300, {"algorithm": "islands", "population": 4}),
        (300, {"algorithm": "nsga2", "crossover": "sbx", "population": 8}),
        (1000, {"batch_size": 3}),
    ],
)
@pytest.mark.parametrize("noise", ["seeded", "hidden", "late", "none"])
def test_every_call_is_counted_and_the_budget_holds(budget, options, noise):
    calls, generator = [], random.Random(0)

    def score(model):
        calls.append(1)
        is_hidden = noise == "hidden" or (noise == "late" and len(calls) > budget / 2)
        offset = random.random() if noise == "seeded" else is_hidden * generator.random()
        return offset - abs(model.weight.item() - 3)

    box = dn.BlackBox(score)
    result = dn.evolve(create_model(), box, evaluations=budget, processes=1, **options)
    assert (result.stopped, result.metrics["evaluations"]) == ("evaluations", len(calls))
    assert 0.6 * budget < len(calls) <= budget


def test_a_budget_that_cannot_start_the_run_is_an_error():
    with pytest.raises(dn.InputError, match="evaluations=5 is too few"):
        dn.evolve(create_model(), dn.BlackBox(lambda _: 0), evaluations=5)


def test_slow_calls_that_finished_before_a_crash_are_not_repeated(tmp_path):
    seen, crash_at = [], [28]

    def score(model):
        if len(seen) == crash_at[0]:
            raise OSError("the instrument failed")
        time.sleep(0.006)
        seen.append(model.weight.item())
        return -abs(seen[-1] - 3)

    box, options = dn.BlackBox(score), {"population": 16, "generations": 3, "init": "fresh"}
    with pytest.raises(OSError, match="instrument"):
        dn.evolve(create_model(), box, out=tmp_path, processes=1, **options)
    finished, crash_at[0] = seen[-5:], None
    seen.clear()
    resumed = dn.resume(tmp_path, data=box, processes=1)
    assert set(finished).isdisjoint(seen[:15])
    assert_same_run(resumed, dn.evolve(create_model(), box, processes=1, **options))
    assert not (tmp_path / "evaluations.jsonl").exists()


def test_the_second_signal_ends_a_run_whose_function_hangs(tmp_path):
    calls_while_hanging, generations = [], []

    def score(model):
        if len(generations) == 3:
            calls_while_hanging.append(1)
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.01)
        return -abs(model.weight.item() - 3)

    box = dn.BlackBox(score)
    result = dn.evolve(create_model(), box, callback=generations.append, out=tmp_path, processes=1)
    assert (result.stopped, len(calls_while_hanging)) == ("interrupted", 1)
    assert result.metrics["validation_score"] == -abs(result.model.weight.item() - 3)
    assert np.isfinite(dn.load_run(tmp_path).metrics["validation_score"])


def test_an_oversize_population_of_seeds_gets_a_message_without_a_gene_count():
    with pytest.raises(dn.InputError, match=r"population of 10,000,000,000 needs"):
        dn.evolve(create_model(), dn.BlackBox(lambda _: 0), algorithm="ars", population=10**10)
