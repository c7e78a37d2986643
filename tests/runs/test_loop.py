"""Callbacks, DEAP's statistics, the time limit, and the choice of the algorithm."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from deap import tools
from support import assert_same_run, compute_plain_loss, get_small_options

import deap_nets as dn


def test_the_state_says_whether_the_last_row_is_current(blobs):
    rows = []

    def note_row(state):
        rows.append((state.is_logged, state.logbook[-1]["generation"] == state.generation))

    dn.evolve("linear", blobs, algorithm="es", population=4, generations=60, callback=note_row)
    assert set(rows) == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("value", "generations"),
    [(True, 1), (np.True_, 1), (torch.tensor(True), 1), (np.False_, 3), (17, 3), ("text", 3)],
)
def test_only_a_boolean_stops_a_run(value, generations, blobs):
    result = dn.evolve("linear", blobs, generations=3, callback=lambda _: value)
    assert result.metrics["generations"] == generations


def test_stats_and_halloffame_see_real_weights(blobs, tmp_path):
    stats, halloffame = tools.Statistics(lambda each: each.fitness.values[0]), tools.HallOfFame(2)
    stats.register("min", min)
    options = {"algorithm": "steady-state", "population": 8, "generations": 5}
    result = dn.evolve("linear", blobs, stats=stats, halloffame=halloffame, out=tmp_path, **options)
    assert result.logbook.select("min") == result.logbook.select("train_loss")
    assert dn.load_run(tmp_path).logbook.select("min") == result.logbook.select("min")
    best_loss = compute_plain_loss(result.to_model(halloffame[0]), blobs.train)
    assert best_loss == pytest.approx(result.logbook[-1]["min"], rel=1e-4)
    assert np.isnan(dn.resume(tmp_path, data=blobs, generations=6).to_dataframe()["min"].iloc[-1])


def test_a_time_limit_includes_the_set_up_and_the_final_report(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def score(model, seed):
        now[0] += 1
        return -model.weight.abs().sum()

    result = dn.evolve(
        torch.nn.Linear(1, 1), dn.BlackBox(score), time_limit=600, population=8, processes=1
    )
    assert result.stopped == "time limit"
    assert now[0] == pytest.approx(600, rel=0.1)


def test_mutation_size_does_not_change_the_algorithm(blobs):
    assert (
        dn.evolve("linear", blobs, generations=1, mutation_size=0.1).settings["algorithm"]
        == "units"
    )


@pytest.mark.parametrize("algorithm", ["ga", "es", "cma", "pso", "adam"])
def test_a_registered_operator_is_never_silently_unused(algorithm, blobs):
    toolbox = dn.make_toolbox("linear", blobs)
    assert dn.evolve(toolbox, algorithm=algorithm, generations=1).stopped == "generations"
    toolbox.register("mutate", tools.mutGaussian, mu=0, sigma=1, indpb=1)
    with pytest.raises(dn.InputError, match="would never call the toolbox's mutate"):
        dn.evolve(toolbox, algorithm=algorithm)


@pytest.mark.slow
def test_nsga2_keeps_its_accurate_end_under_a_batch_size(digits):
    options = {"algorithm": "nsga2", "population": 30, "generations": 40}
    full, batched = (
        dn.evolve("linear", digits, **options, **extra).front.most_accurate().validation["accuracy"]
        for extra in ({}, {"batch_size": 128})
    )
    assert batched > full - 0.03


@dataclass
class Archivist(dn.Algorithm):
    def initialize_state(self):
        self.cells = {(0, 0): self.champion(), 7: {1, 2}, "a/b": Counter([3]), None: deque([1], 4)}

    def ask(self, progress):
        assert list(self.cells)[:4] == [(0, 0), 7, "a/b", None]
        assert (self.cells[7], self.cells["a/b"][3], self.cells[None].maxlen) == ({1, 2}, 1, 4)
        return list(self.cells.values())[
            -1 if progress.generation > 1 else 0
        ].genes + np.random.randn(8, 18)

    def tell(self, candidates, scores, progress):
        self.cells[progress.generation, 1] = self.champion()


def test_a_checkpoint_holds_a_dict_with_any_keys(blobs, tmp_path):
    options = get_small_options("ga", algorithm=Archivist())
    dn.evolve(
        "linear", blobs, out=tmp_path, callback=lambda state: state.generation == 5, **options
    )
    resumed = dn.resume(tmp_path, data=blobs, algorithm=Archivist())
    assert_same_run(resumed, dn.evolve("linear", blobs, **options))
