"""A function that evaluates a whole block of candidates in one call."""

import numpy as np
import pytest
import torch
from deap import algorithms, tools
from support import ALGORITHM_OPTIONS, assert_same_run, get_small_options, weights
from torch import nn

import deap_nets as dn

NEED_GRADIENT = ("memetic", "baldwin", "nsga2-lamarck", "adam", "units")
X = torch.linspace(-1, 1, 12).view(4, 3)


def compute_errors(model, candidate_count):
    return (model(X.repeat(candidate_count, 1)) - 2).square().view(candidate_count, -1).mean(1)


def compute_noisy_errors(model, candidate_count, seed):
    noise = torch.rand(candidate_count, generator=torch.Generator().manual_seed(seed))
    return compute_errors(model, candidate_count) + 0.01 * noise


def minimize(function, **options):
    box = dn.BlackBox(function, maximize=False, vectorized=True)
    return dn.evolve(nn.Linear(3, 1), box, **options)


@pytest.mark.parametrize("name", [each for each in ALGORITHM_OPTIONS if each not in NEED_GRADIENT])
def test_every_algorithm_learns_and_resumes_exactly(name, tmp_path):
    options = get_small_options(name, batch_size=2)
    whole = minimize(compute_noisy_errors, **options)
    assert whole.metrics["validation_score"] < whole.logbook[0]["validation_score"]
    minimize(
        compute_noisy_errors, out=tmp_path, callback=lambda state: state.generation == 4, **options
    )
    box = dn.BlackBox(compute_noisy_errors, maximize=False, vectorized=True)
    assert_same_run(dn.resume(tmp_path, data=box), whole)


def test_a_generation_is_one_call_and_the_metrics_are_the_models_own():
    counts = []
    result = minimize(lambda model, n: counts.append(n) or compute_errors(model, n), generations=40)
    assert counts.count(result.settings["population"] + 1) == 40
    assert (len(counts) < 55, result.metrics["evaluations"]) == (True, sum(counts))
    assert result.metrics["test_score"] == pytest.approx(
        compute_errors(result.model, 1).item(), abs=1e-9
    )
    assert result.metrics["test_score"] < 1e-4


@pytest.mark.parametrize("shares_start", [False, True])
def test_a_reported_score_is_a_mean_whether_or_not_candidates_share_their_start(shares_start):
    drawn = []

    def draw_scores(model, candidate_count):
        drawn.extend(torch.rand(1 if shares_start else candidate_count).tolist())
        return drawn[-1:] * candidate_count if shares_start else drawn[-candidate_count:]

    result = minimize(draw_scores, generations=2, population=8)
    test_draws = drawn[-4:] if shares_start else drawn[-20:]
    assert len(set(test_draws)) == len(test_draws)
    assert result.metrics["test_score"] == pytest.approx(np.mean(test_draws))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.gain = nn.GRU(3, 4, batch_first=True), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.gru(x.view(-1, 4, 3))[0][:, -1] * self.gain


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 100), nn.Tanh(), nn.Linear(100, 2)),
        lambda: nn.Sequential(nn.Conv1d(4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(10, 2)),
        lambda: nn.TransformerEncoderLayer(3, 1, 8, batch_first=True),
        Recurrent,
    ],
)
def test_scores_equal_those_of_each_candidates_own_module(create_model):
    def score(model, candidate_count):
        inputs = torch.stack([X, X.flip(0) ** 2]).repeat(candidate_count, 1, 1)
        return model(inputs).reshape(candidate_count, -1).sin().sum(1)

    states, box = [], dn.BlackBox(score, vectorized=True)
    for algorithm in ("es", "steady-state"):
        result = dn.evolve(
            create_model(),
            box,
            algorithm=algorithm,
            population=6,
            generations=1,
            callback=states.append,
        )
        for individual in states[-1].population:
            expected = score(result.to_model(individual), 1).item()
            assert individual.fitness.values[0] == pytest.approx(expected, abs=1e-4)


def test_a_toolbox_evaluates_a_stock_loops_offspring_in_one_call():
    counts = []
    box = dn.BlackBox(
        lambda model, n: counts.append(n) or compute_errors(model, n), False, vectorized=True
    )
    toolbox = dn.make_toolbox(nn.Linear(3, 1), box, seed=0)
    population, _ = algorithms.eaMuPlusLambda(
        toolbox.population(n=20), toolbox, 20, 20, 0.5, 0.5, 3, verbose=False
    )
    assert counts[1:] == [20] * 4
    best = tools.selBest(population, 1)[0]
    assert best.fitness.values[0] == pytest.approx(compute_errors(toolbox.to_model(best), 1).item())


def test_several_scores_and_measures_are_read_from_matrices_or_tuples():
    def score(model, candidate_count):
        outputs = model(X[:1].repeat(candidate_count, 1))
        return (outputs[:, 0], outputs[:, 1].numpy()), outputs[:, 2:]

    box = dn.BlackBox(score, (True, False), vectorized=True, measure_ranges=[(-1, 1)])
    toolbox = dn.make_toolbox(nn.Linear(3, 3), box)
    population = toolbox.population(n=2)
    scores = toolbox.evaluator.evaluate(np.array(population), None)
    expected = torch.cat([toolbox.to_model(each)(X[:1]) for each in population]).detach()
    np.testing.assert_allclose(np.hstack([scores.objectives, scores.measures]), expected, atol=1e-6)


def test_blocks_stay_within_the_memory_budget_and_change_no_score():
    counts, options = [], {"algorithm": "es", "population": 16, "generations": 3}
    split = minimize(
        lambda model, n: counts.append(n) or compute_errors(model, n), memory_budget=2e-4, **options
    )
    assert sorted(counts)[-2] == 6
    torch.testing.assert_close(
        weights(split.model), weights(minimize(compute_errors, **options).model)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, seed: 0, r"called as fn\(model, candidate_count\)"),
        (lambda model, n: torch.zeros(()), r"must return scores of the shape \(8,\)"),
        (lambda model, n: model(X.repeat(n, 1)), r"It returned the shape \(32, 1\)"),
        (lambda model, n: model(X[:3]), "3"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(dn.InputError, match=message):
        minimize(function)


@pytest.mark.parametrize(("options", "momentum"), [({}, 0.5), ({"population": 64}, 0)])
def test_the_default_momentum_needs_a_large_population(options, momentum):
    def compute_scores(model, candidate_count, seed):
        generator = torch.Generator().manual_seed(seed)
        return model(torch.randn(candidate_count, 2, generator=generator))[:, 0]

    box = dn.BlackBox(compute_scores, vectorized=True)
    result = dn.evolve(nn.Linear(2, 1), box, generations=1, **options)
    assert result.settings["momentum"] == momentum
