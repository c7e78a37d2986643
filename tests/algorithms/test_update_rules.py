"""Each algorithm's update rule, against values that are computed independently here."""

from itertools import count

import numpy as np
import pytest
import torch
from deap import tools
from support import weights
from torch import nn

import deap_nets as dn
from deap_nets.algorithms import pso
from deap_nets.genomes import kernels
from deap_nets.genomes.candidates import PerturbationBatch, materialize_genomes


def evolve_and_record(model, data, **options):
    states = []
    result = dn.evolve(model, data, callback=states.append, **{"conditioning": False, **options})
    return result, states


def get_losses(state):
    return np.array([each.fitness.values[0] for each in state.population])


def test_ga_moves_to_the_rank_weighted_mean_of_its_better_half(blobs):
    _, (first, second) = evolve_and_record(
        "linear", blobs, algorithm="ga", population=6, generations=2
    )
    children = np.array(first.population)[get_losses(first).argsort()]
    rank_weights = np.log(3.5 / np.array([1, 2, 3]))
    np.testing.assert_allclose(children.mean(axis=0), first.best, atol=1e-6)
    np.testing.assert_allclose(
        rank_weights @ children[:3] / rank_weights.sum(), second.best, atol=1e-6
    )


def test_es_moves_along_the_rank_weighted_noise(blobs):
    options = {"population": 4, "generations": 2, "lr": 0.2, "mutation_size": 0.5}
    _, (first, second) = evolve_and_record("linear", blobs, algorithm="es", **options)
    noise = (np.array(first.population) - first.best.genes) / 0.5
    shaped_fitness = (
        np.array([1, 1 / 3, -1 / 3, -1])[get_losses(first).argsort().argsort()] * (1.5 / 4) ** 0.5
    )
    np.testing.assert_allclose(noise[::2], -noise[1::2], atol=1e-6)
    np.testing.assert_allclose(
        first.best.genes + 0.2 * shaped_fitness @ noise, second.best, atol=1e-6
    )


def ask_genes(optimizer):
    """Return the next generation's samples as a matrix, and its mean."""
    *samples, mean = (candidate.genes for candidate in optimizer.ask())
    return np.array(samples), mean


def tell_in_order(optimizer, scores):
    optimizer.tell({each.id: score for each, score in zip(optimizer.ask(), scores, strict=True)})


def test_es_gives_tied_candidates_their_mean_rank():
    optimizer = dn.Optimizer(nn.Linear(2, 1), algorithm="es", population=5, lr=0.35, generations=9)
    samples, mean = ask_genes(optimizer)
    tell_in_order(optimizer, [1, 5, 1, 0, 0])
    shaped_fitness = np.array([0, 1, 0, -1]) * (1.5 / 4) ** 0.5
    expected = mean + shaped_fitness @ (samples - mean)
    np.testing.assert_allclose(ask_genes(optimizer)[1], expected, atol=1e-6)


def test_ars_follows_rank_utilities_first_and_scores_later():
    optimizer = dn.Optimizer(nn.Linear(2, 1), algorithm="ars", population=5, generations=2)
    # The utilities are log(2.5 / rank), or 0: their pair differences are 0.2231 and -0.9163.
    # The scores' pair differences are 2 and -9. Each vector is scaled to the length 1.
    by_rank, by_score = np.array([0.23661, -0.97160]), np.array([0.21693, -0.97619])
    samples, mean = ask_genes(optimizer)
    tell_in_order(optimizer, [3, 1, 0, 9, 0])
    expected = mean + 0.3 * by_rank @ (samples[::2] - mean)
    samples, mean = ask_genes(optimizer)
    np.testing.assert_allclose(mean, expected, atol=1e-5)

    optimizer = dn.Optimizer(nn.Linear(2, 1), algorithm="ars", population=5, generations=4)
    for _ in range(2):
        tell_in_order(optimizer, [0] * 5)
    samples, mean = ask_genes(optimizer)
    tell_in_order(optimizer, [3, 1, 0, 9, 0])
    direction = 0.25 * by_score + 0.75 * by_rank  # half of the budget is spent
    expected = mean + 0.3 * direction / np.linalg.norm(direction) @ (samples[::2] - mean)
    np.testing.assert_allclose(ask_genes(optimizer)[1], expected, atol=1e-5)


def test_ars_adds_a_share_of_its_previous_update():
    optimizer = dn.Optimizer(nn.Linear(2, 1), algorithm="ars", population=5, momentum=0.5)
    means = []
    for scores in ([3, 1, 0, 9, 0], [0] * 5, [0] * 5, [0] * 5):  # ties give no new update
        means.append(ask_genes(optimizer)[1])
        tell_in_order(optimizer, scores)
    updates = np.diff(means, axis=0)
    assert np.abs(updates[0]).min() > 1e-3
    np.testing.assert_allclose(updates, np.outer([1, 0.5, 0.25], updates[0]), atol=1e-6)


@pytest.mark.parametrize(("generations", "step_size"), [(20, 0.3), (200, 0.15), (5000, 0.03)])
def test_ars_with_momentum_takes_shorter_steps_in_a_longer_run(generations, step_size):
    options = {"algorithm": "ars", "population": 3, "momentum": 0.5, "generations": generations}
    optimizer = dn.Optimizer(nn.Linear(2, 1), **options)
    samples, mean = ask_genes(optimizer)
    tell_in_order(optimizer, [1, 0, 0])
    expected = mean + step_size * (samples[0] - mean)
    np.testing.assert_allclose(ask_genes(optimizer)[1], expected, atol=1e-6)


def test_ga_adapts_its_step_size_by_the_one_fifth_rule():
    options = {"algorithm": "ga", "population": 11, "generations": 20, "mutation_size": 0.5}
    optimizer, sigmas = dn.Optimizer(nn.Linear(4000, 1, bias=False), **options), []
    for success_count in (3, 3, 2, 0, 0, 10, 10, 10):
        samples, mean = ask_genes(optimizer)
        sigmas.append((samples - mean).std() * 4000**0.5)
        tell_in_order(optimizer, [1] * success_count + [0] * (11 - success_count))
    # The multiplier grows if over 2 of 10 beat the mean, never falls below 1, and is fixed once
    # 30% of the generations are done.
    multipliers = 1.15 ** np.array([0, 1, 2, 1, 0, 0, 1, 1])
    np.testing.assert_allclose(sigmas, 0.5 * multipliers * (1 - np.arange(8) / 20), rtol=0.02)


def test_pso_velocity_has_inertia_and_two_independent_uniform_terms():
    def compute_velocity(velocity, own, swarm):
        arrays = (np.full(100_000, value, np.float32) for value in (velocity, 1, own, swarm))
        return kernels.swarm_velocity(*arrays, 7, pso.INERTIA, pso.ACCELERATION)

    np.testing.assert_allclose(compute_velocity(2, 1, 1), 2 * 0.7298, rtol=1e-6)
    own, social = compute_velocity(0, 2, 1), compute_velocity(0, 1, -1)
    assert (own.mean(), own.max()) == pytest.approx((1.49618 / 2, 1.49618), rel=0.01)
    assert (social.mean(), social.min()) == pytest.approx((-1.49618, -2 * 1.49618), rel=0.01)
    assert abs(np.corrcoef(own, social)[0, 1]) < 0.02


def test_pso_updates_positions_and_personal_bests(blobs, monkeypatch):
    calls, stock = [], kernels.swarm_velocity

    def record_call(*arguments):
        calls.append((*arguments[:4], stock(*arguments)))
        return calls[-1][-1]

    monkeypatch.setattr(kernels, "swarm_velocity", record_call)
    _, states = evolve_and_record("linear", blobs, algorithm="pso", population=5, generations=6)
    velocity, position, own, swarm_best, new = (
        np.array(calls).reshape(6, 5, 5, 18).transpose(2, 0, 1, 3)
    )
    np.testing.assert_array_equal(velocity[1:], new[:-1])
    np.testing.assert_array_equal(position[1:], position[:-1] + new[:-1])
    np.testing.assert_array_equal(own[1:], [state.population for state in states[:-1]])
    np.testing.assert_array_equal(swarm_best[1:, 0], [state.best for state in states[:-1]])
    assert (np.diff(list(map(get_losses, states)), axis=0) <= 0).all()


def test_each_islands_best_replaces_the_worst_of_the_next(blobs):
    options = {"islands": 3, "population": 4, "meet_every": 2, "generations": 1, "processes": 1}
    _, (state,) = evolve_and_record(
        "linear", blobs, algorithm="islands", mutation_probability=1, **options
    )
    islands = [state.population[start : start + 4] for start in (0, 4, 8)]
    for sender, receiver in zip(islands, islands[1:] + islands[:1], strict=True):
        assert sender[0] in receiver


@pytest.mark.parametrize(
    ("parents", "mean_rank"), [("truncation", 12), ("tournament", 24.5), (tools.selWorst, 49.5)]
)
def test_parents_are_drawn_as_selection_says(parents, mean_rank, blobs):
    initial_genomes = dn.make_toolbox("linear", blobs, seed=0).population(n=100)
    toolbox = dn.make_toolbox("linear", blobs)
    initial_genomes.sort(key=toolbox.evaluate)
    drawn = []

    def record_parent(child):
        drawn.append(initial_genomes.index(child))
        return (child,)

    evolve_and_record(
        "linear",
        blobs,
        init=initial_genomes,
        parents=parents,
        crossover="none",
        mutation=record_parent,
        generations=1,
    )
    assert np.mean(drawn) == pytest.approx(mean_rank, abs=6)


def test_nsga2s_parents_come_from_the_better_fronts(blobs):
    initial_genomes = [
        np.full(18, size) for size in np.linspace(0.1, 5, 100)
    ]  # all predict the first class
    drawn = []
    evolve_and_record(
        "linear",
        blobs,
        algorithm="nsga2",
        init=initial_genomes,
        crossover="none",
        mutation=lambda child: drawn.append(child[0]) or (child,),
        generations=1,
    )
    assert np.mean(drawn) == pytest.approx(0.1 + 4.9 / 3, abs=0.3)


@pytest.mark.parametrize("algorithm", [None, "ga", "es", "adam", "memetic"])
def test_a_time_limit_spans_the_schedule(algorithm, digits, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def advance_clock(_state):
        now[0] += 5 if algorithm in ("adam", "memetic") else 1

    result = dn.evolve(
        "linear", digits, algorithm=algorithm, time_limit=100, callback=advance_clock
    )
    assert result.stopped == "time limit"
    assert result.metrics["validation_accuracy"] > 0.9
    if algorithm == "ga":
        spread = result.logbook.select("diversity")
        assert spread[-1] < 0.05 * spread[len(spread) // 2]


def test_perturbations_score_as_their_genomes_do(digits):
    problem = dn.make_toolbox("mlp", digits, hidden=[40, 30], conditioning=True).evaluator.problem
    mean = problem.codec.sample(1, 0)[0]
    perturbations = PerturbationBatch(
        problem.noise, torch.tensor(mean), np.array([5, 5, 9, 2]), np.array([0.5, -0.5, 1, 0])
    )
    genomes = materialize_genomes(perturbations)
    assert len(problem.noise.rank_one_names) == 2
    np.testing.assert_array_equal(genomes[3], mean)
    np.testing.assert_allclose(
        problem.score(perturbations, None), problem.score(genomes, None), 1e-5
    )


def test_a_better_model_from_an_unlogged_stop_is_kept_after_resuming(blobs, tmp_path):
    def mutate_to_worse(child):
        child.genes = trained_weights.numpy() if next(calls) < 2 else np.zeros(18)
        return (child,)

    trained_weights, calls = weights(dn.evolve("linear", blobs, generations=50).model), count()
    own = {"mutation": mutate_to_worse, "survival": lambda individuals, k: individuals[:k]}
    options = {"population": 2, "generations": 6, "log_every": 2, "checkpoint_every": 0}
    first = dn.evolve("linear", blobs, out=tmp_path, callback=lambda _: True, **own, **options)
    assert torch.equal(weights(first.model), trained_weights)
    for stop in (lambda state: state.generation == 3, None):
        resumed = dn.resume(tmp_path, data=blobs, callback=stop, **own)
        assert torch.equal(weights(resumed.model), trained_weights)
        assert resumed.metrics["best_generation"] == 1
