"""Ask and tell."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import ALGORITHM_OPTIONS, assert_same_run, weights
from torch import nn

import deap_nets as dn

NEED_MORE_THAN_SCORES = ("memetic", "baldwin", "nsga2-lamarck", "adam", "units")
SCORE_ONLY = [name for name in ALGORITHM_OPTIONS if name not in NEED_MORE_THAN_SCORES]


def create_optimizer(name, **options):
    maximize = (False, False) if name == "nsga2" else False
    options = {"population": 8, "generations": 12, **ALGORITHM_OPTIONS[name], **options}
    return dn.Optimizer(nn.Linear(3, 1), maximize=maximize, **options)


def measure(genes, name=None):
    distance = float(np.square(genes - np.float32(0.5)).sum())
    return (distance, float(np.square(genes).sum())) if name == "nsga2" else distance


def run_to_end(optimizer, name=None):
    while candidates := optimizer.ask():
        optimizer.tell({each.id: measure(each.genes, name) for each in candidates})
    return optimizer.get_result()


@pytest.mark.parametrize("name", SCORE_ONLY)
def test_it_learns_and_reports_a_score_that_was_told(name):
    optimizer = create_optimizer(name, generations=40)
    first = [measure(each.genes) for each in optimizer.ask()]
    assert len(first) == 8 * ALGORITHM_OPTIONS[name].get("islands", 1)
    result = run_to_end(optimizer, name)
    distance = measure(weights(result.model).numpy())
    assert result.metrics["train_score_1" if name == "nsga2" else "train_score"] == distance
    assert distance < np.median(first) / 2
    assert (result.stopped, len(result.front) > 1) == ("generations", name == "nsga2")


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("name", SCORE_ONLY)
def test_loading_between_any_two_calls_gives_the_same_bits(name, noisy, tmp_path):
    options = {"population": 4, "generations": 4, "noisy": noisy}
    create_optimizer(name, out=tmp_path, **options)
    while candidates := dn.load_optimizer(tmp_path).ask():
        told = candidates[::-1][: len(candidates) // 2 + 1]
        dn.load_optimizer(tmp_path).tell({each.id: measure(each.genes, name) for each in told})
    expected = run_to_end(create_optimizer(name, **options), name)
    assert_same_run(dn.load_optimizer(tmp_path).get_result(), expected)
    assert torch.equal(weights(dn.load_run(tmp_path).model), weights(expected.model))


@pytest.mark.slow
def test_a_process_that_is_killed_after_tell_loses_nothing(tmp_path):
    optimizer = create_optimizer("cma", out=tmp_path)
    code = (
        "import os, sys, numpy as np, deap_nets as dn\n"
        "optimizer = dn.load_optimizer(sys.argv[1])\n"
        "for _ in range(11):\n"
        "    each = optimizer.ask()[-1]\n"
        "    optimizer.tell({each.id: float(np.square(each.genes - np.float32(0.5)).sum())})\n"
        "open(sys.argv[1] + '/evaluations.jsonl', 'a', 1).write('\\n[[11, [0.')\n"
        "os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    assert (len(optimizer.ask()), optimizer.generation) == (5, 2)
    assert_same_run(run_to_end(optimizer), run_to_end(create_optimizer("cma")))


@pytest.mark.parametrize("name", ["ga", "steady-state", "generational", "gray", "nsga2", "pso"])
def test_it_proposes_what_deaps_loop_evaluates_under_evolve(name):
    options = {"generations": 5, "init": "fresh"} | (
        {"crossover": "sbx"} if name == "nsga2" else {}
    )
    box = dn.BlackBox(
        lambda model: measure(weights(model).numpy(), name),
        maximize=(False,) * (1 + (name == "nsga2")),
    )
    expected = dn.evolve(
        nn.Linear(3, 1),
        box,
        **ALGORITHM_OPTIONS[name],
        **options,
        population=8 - (name == "ga"),
        processes=1,
    )
    result = run_to_end(create_optimizer(name, **options), name)
    mean_column = next(column for column in result.logbook.header if column.startswith("mean_"))
    assert result.logbook.select(mean_column)[-5:] == expected.logbook.select(mean_column)[-5:]


def test_wrong_ids_and_scores_are_refused_and_nothing_is_recorded():
    optimizer = create_optimizer("cma")
    with pytest.raises(dn.InputError, match="no result until"):
        optimizer.get_result()
    optimizer.tell({0: 1.0})
    for scores, message in [
        ({1: 1.0, 8: 1.0}, "No candidate has the id 8"),
        ({"1": 1.0}, "No candidate has the id '1'"),
        ({1: 1.0, 0: 2.0}, "id 0 already has a score"),
        ({1: (1.0, 2.0)}, "must be one number for each entry of maximize, so 1"),
        ({1: None}, "tell NaN"),
        ([1.0], "needs a dict"),
    ]:
        with pytest.raises(dn.InputError, match=message):
            optimizer.tell(scores)
    assert [each.id for each in optimizer.ask()] == list(range(1, 8))
    optimizer.tell(dict.fromkeys(range(1, 8), 0.0))
    with pytest.raises(dn.InputError, match="id 3 already has a score"):
        optimizer.tell({3: 0.0})


@pytest.mark.parametrize("name", SCORE_ONLY)
def test_nan_ranks_last_even_if_a_whole_generation_fails(name):
    optimizer = create_optimizer(name)
    optimizer.tell({each.id: np.nan for each in optimizer.ask()})
    while candidates := optimizer.ask():
        optimizer.tell({c.id: measure(c.genes, name) if c.id % 3 else np.nan for c in candidates})
    assert np.isfinite(list(optimizer.get_result().metrics.values())).all()


@pytest.mark.parametrize("drift", [0, -1])
def test_the_default_returns_the_optimum_whether_or_not_scores_drift(drift):
    optimizer = dn.Optimizer(nn.Linear(1, 1, bias=False), population=8)
    for generation in range(120):
        optimizer.tell({c.id: -abs(c.genes[0] - 3) + drift * generation for c in optimizer.ask()})
    assert optimizer.get_result().model.weight.item() == pytest.approx(3, abs=1e-3)


def test_weights_that_were_set_are_the_starting_point():
    model = nn.Linear(3, 1)
    nn.init.constant_(model.weight, 40.0)
    candidate = dn.Optimizer(model).ask()[-1]
    assert torch.equal(weights(candidate.to_model()), weights(model))


def test_a_finished_run_is_extended_and_is_no_run_of_evolve(tmp_path):
    run_to_end(create_optimizer("es", generations=2, out=tmp_path))
    assert run_to_end(dn.load_optimizer(tmp_path, generations=4)).metrics["generations"] == 4
    with pytest.raises(dn.InputError, match="load_optimizer"):
        dn.resume(tmp_path)
    with pytest.raises(dn.InputError, match="never overwritten"):
        create_optimizer("es", out=tmp_path)


@dataclass
class StepOnly(dn.Algorithm):
    def step(self, progress):
        self.individuals = self.scored(self.individuals)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "adam"}, "needs a gradient"),
        ({"algorithm": "units"}, "needs a data set"),
        ({"algorithm": StepOnly()}, "defines ask and tell"),
        ({"time_limit": 5}, "does not take time_limit"),
    ],
)
def test_what_needs_more_than_scores_is_refused(options, message):
    with pytest.raises(dn.InputError, match=message):
        dn.Optimizer(nn.Linear(3, 1), **options)
