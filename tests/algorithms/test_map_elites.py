"""Quality diversity: `map-elites`, its archive and its heat map."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from deap import tools
from environments import make_environment
from support import assert_same_run, weights
from torch import nn

import deap_nets as dn
from deap_nets.plots.style import draw_off_screen

RANGES = [(-1, 1), (-1, 1)]
SMALL = {"population": 20, "generations": 12, "archive_shape": (8, 6), "processes": 1}
OPERATORS = {
    "crossover": tools.cxTwoPoint,
    "mutation": partial(tools.mutGaussian, mu=0, sigma=0.5, indpb=0.5),
}


def compute_outcome(model):
    genes = weights(model).double()
    return 10 - genes[2:].square().mean().item(), genes[:2].tanh().tolist()


def compute_cost(model):
    score, measures = compute_outcome(model)
    return -score, measures


def compute_noisy_outcome(model, seed):
    """The score has the mean 0 for all weights, and its noise is independent between models."""
    measures = compute_outcome(model)[1]
    generator = np.random.default_rng([seed, *weights(model).numpy().view(np.uint32)])
    return generator.normal(), measures


def create_box(function=compute_outcome, **options):
    return dn.BlackBox(function, **{"measure_ranges": RANGES, **options})


def run_small(function=compute_outcome, gene_count=5, **options):
    model = nn.Linear(gene_count - 1, 1)
    return dn.evolve(model, create_box(function), **{"init": "fresh", **SMALL, **options})


def assert_same_archive(first, second):
    np.testing.assert_equal(first.archive.data(), second.archive.data())


def assert_elites_match(result, function=compute_outcome):
    assert len(result.archive) > 3
    for elite in result.archive:
        score, measures = function(result.to_model(elite["solution"]))
        assert (elite["score"], elite["measures"].tolist()) == (score, measures)


def test_each_cell_holds_the_best_candidate_that_fell_into_it():
    candidates = []
    result = run_small(callback=lambda state: candidates.extend(state.population))
    best = {}
    for candidate in candidates:
        score, measures = compute_outcome(result.to_model(candidate))
        index = result.archive.index_of_single(measures)
        best[index] = max(score, best.get(index, -np.inf))
    assert {elite["index"]: elite["score"] for elite in result.archive} == best
    assert_elites_match(result)
    last_row = result.logbook[-1]
    assert last_row["coverage"] == len(best) / 48
    assert last_row["qd_score"] == pytest.approx(sum(best.values()))
    assert result.archive.stats.qd_score == pytest.approx(last_row["qd_score"])
    assert f"Archive: coverage {len(best) / 48:.1%}" in repr(result)
    assert result.metrics["test_score"] == max(best.values())


@pytest.mark.parametrize("gene_count", [5, 300])
def test_a_vectorized_box_fills_the_archive_with_good_elites(gene_count):
    def compute_outcomes(model, candidate_count):
        outputs = model(torch.eye(gene_count).repeat(candidate_count, 1))
        outputs = outputs.view(candidate_count, gene_count) * gene_count**0.5
        return -(outputs[:, 2:4] - 2).abs().mean(1), (outputs[:, :2] / 2).tanh()

    box = create_box(compute_outcomes, vectorized=True)
    options = {"archive_shape": (8, 6), "population": 100, "generations": 60, "init": "fresh"}
    result = dn.evolve(nn.Linear(gene_count, 1, bias=False), box, **options)
    assert result.settings["algorithm"] == "map-elites"
    assert result.archive.stats.coverage == 1
    assert result.archive.stats.obj_mean > -0.4  # the first candidates score about -2


def test_a_minimised_score_gives_the_same_elites():
    box = create_box(compute_cost, maximize=False)
    minimised = dn.evolve(nn.Linear(4, 1), box, init="fresh", qd_score_offset=-2, **SMALL)
    maximised = run_small(qd_score_offset=2)
    assert_elites_match(minimised, compute_cost)
    np.testing.assert_equal(minimised.archive.data("solution"), maximised.archive.data("solution"))
    assert minimised.logbook[-1]["qd_score_offset"] == -2
    expected = pytest.approx((maximised.archive.data("score") - 2).sum())
    assert minimised.logbook[-1]["qd_score"] == minimised.archive.stats.qd_score == expected


def test_the_qd_score_never_falls_when_scores_are_negative():
    qd_scores = run_small(compute_cost).logbook.select("qd_score")
    assert qd_scores == sorted(qd_scores)
    assert qd_scores[-1] > 0


@pytest.mark.parametrize(
    ("function", "gene_count", "options"),
    [
        (compute_outcome, 5, {"population": 100}),
        (compute_outcome, 300, {}),
        (compute_outcome, 5, {"population": 2, "bounds": (-1, 1)}),
        (compute_noisy_outcome, 5, {}),
        (compute_outcome, 5, OPERATORS),
    ],
    ids=["full", "separable", "bounded", "noisy", "operators"],
)
def test_a_resumed_run_equals_an_unbroken_one(function, gene_count, options, tmp_path):
    run = partial(run_small, function, gene_count, algorithm="map-elites", log_every=1, **options)
    run(out=tmp_path, callback=lambda state: state.generation == 5)
    operators = {name: options[name] for name in OPERATORS.keys() & options}
    resumed = dn.resume(tmp_path, data=create_box(function), processes=1, **operators)
    unbroken = run()
    assert_same_run(resumed, unbroken)
    assert_same_archive(resumed, unbroken)
    assert_same_archive(dn.load_run(tmp_path), unbroken)


def test_resuming_with_a_changed_function_scores_the_elites_again(tmp_path):
    run_small(out=tmp_path, generations=5)
    result = dn.resume(tmp_path, data=create_box(compute_cost), generations=7, processes=1)
    assert_elites_match(result, compute_cost)


def test_workers_give_the_same_archive():
    from distributed import Client

    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    with Client(processes=False, n_workers=2, threads_per_worker=1, **loopback) as client:
        options = {name: SMALL[name] for name in SMALL.keys() - {"processes"}}
        result = dn.evolve(
            nn.Linear(4, 1),
            create_box(),
            init="fresh",
            scheduler=client.scheduler.address,
            **options,
        )
    assert result.metrics["workers"] == 2
    assert_same_archive(result, run_small())


def test_noisy_elites_are_scored_again_within_the_budget_of_calls():
    seeds = []

    def record_call(model, seed):
        seeds.append(seed)
        return compute_noisy_outcome(model, seed)

    options = {name: SMALL[name] for name in SMALL.keys() - {"generations"}}
    result = dn.evolve(nn.Linear(4, 1), create_box(record_call), evaluations=2000, **options)
    assert 1700 < len(seeds) == result.metrics["evaluations"] <= 2000
    last_row = result.logbook[-1]
    assert last_row["qd_score"] / (48 * last_row["coverage"]) + last_row["qd_score_offset"] > 1
    assert abs(result.archive.stats.obj_mean) < 0.2
    assert result.metrics["qd_score"] == pytest.approx(result.archive.stats.qd_score)


def test_a_small_budget_of_calls_lowers_the_population():
    result = dn.evolve(nn.Linear(4, 1), create_box(), evaluations=60, processes=1)
    assert result.metrics["evaluations"] <= 60
    assert_elites_match(result)


def test_an_environments_elites_resume_exactly(tmp_path):
    def measure_episode(episode):
        return [np.mean(episode.actions)]

    environment = make_environment(measures=measure_episode, measure_ranges=[(5_000, 45_000)])
    options = SMALL | {"archive_shape": (8,), "generations": 4, "population": 12}
    dn.evolve("linear", environment, out=tmp_path, callback=lambda s: s.generation == 2, **options)
    result = dn.resume(tmp_path, data=environment, processes=1)
    assert_same_archive(result, dn.evolve("linear", environment, **options))
    assert result.metrics["coverage"] == len(result.archive) / 8 > 0.2


@pytest.mark.parametrize("uses_toolbox", [False, True])
def test_deap_operators_replace_the_emitters(uses_toolbox):
    def round_genes(individual):
        individual[:] = [float(round(gene + np.random.randn())) for gene in individual]
        return (individual,)

    populations = []
    options = {"callback": lambda state: populations.append(state.population)}
    if uses_toolbox:
        toolbox = dn.make_toolbox(nn.Linear(4, 1), create_box(), processes=1)
        toolbox.register("mutate", round_genes)
        result = dn.evolve(toolbox, population=20, generations=4, **options)
    else:
        result = run_small(mutation=round_genes, **options)
    genes = np.array([individual.genes for individual in populations[-1]])
    assert (genes == genes.round()).all()
    assert_elites_match(result)


@pytest.mark.filterwarnings("error::UserWarning")
def test_bounds_hold_and_given_weights_enter_the_archive():
    start = [0.3, -0.3, 0.0, 0.0, 0.0]
    result = run_small(init=[start], bounds=(-0.4, 0.4), mutation_size=0.5)
    assert np.abs(result.archive.data("solution")).max() <= np.float32(0.4)
    assert np.float32(start).tolist() in result.archive.data("solution").tolist()
    assert_elites_match(result)


def test_an_optimizer_takes_measures_and_continues_from_its_directory(tmp_path):
    def tell_generations(optimizer, count):
        for _ in range(count):
            optimizer.tell({each.id: compute_outcome(each.to_model()) for each in optimizer.ask()})
        return optimizer.get_result()

    create = partial(dn.Optimizer, measure_ranges=RANGES, population=12, init="fresh")
    tell_generations(create(nn.Linear(4, 1), out=tmp_path), 3)
    optimizer = dn.load_optimizer(tmp_path)
    with pytest.raises(dn.InputError, match=r"\(score, measures\), with 2 measures"):
        optimizer.tell({optimizer.ask()[0].id: (1.0, [0.5])})
    result = tell_generations(optimizer, 3)
    assert_same_archive(result, tell_generations(create(nn.Linear(4, 1)), 6))
    assert_elites_match(result)


def test_candidates_with_nan_are_left_out_with_one_warning():
    def fail_sometimes(model):
        score, (first, second) = compute_outcome(model)
        return np.nan if first < 0 else score, (first, np.nan if second < 0 else second)

    with pytest.warns(UserWarning, match="NaN or infinite measure") as caught:
        result = run_small(fail_sometimes)
    assert len(caught) == 1
    assert (result.archive.data("measures") >= 0).all()
    assert_elites_match(result)


def test_measures_that_are_mostly_out_of_range_give_a_warning():
    def shift_measure(model):
        score, (first, second) = compute_outcome(model)
        return score, (first, second + 1e12)

    with pytest.warns(UserWarning, match=r"100% .* measure_ranges\[1\]=\(-1.0, 1.0\).* 1e\+12"):
        result = run_small(shift_measure)
    assert (result.archive.data("index") % 6 == 5).all()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda model: (1.0, [0.0]), {}, "with 2 measures"),
        (lambda model: (1.0, [0.0, np.nan]), {}, r"Every candidate has a NaN .*\[0.0, nan\]"),
        (compute_outcome, {"archive_shape": (4,)}, r"archive_shape needs 2 entries.*\(4,\)"),
        (compute_outcome, {"archive_shape": (4, 0)}, "archive_shape"),
        (compute_outcome, {"archive_shape": (10**6, 10**6)}, "smaller archive_shape"),
        (compute_outcome, {"objectives": ["score", "nonzeros"]}, "one objective"),
    ],
)
def test_bad_input_is_refused(function, options, message):
    with pytest.raises(dn.InputError, match=message):
        run_small(function, algorithm="map-elites", **options)


def test_a_problem_without_measures_has_no_archive(blobs):
    with pytest.raises(dn.InputError, match="Pass measure_ranges"):
        dn.evolve("linear", blobs, algorithm="map-elites")
    result = dn.evolve("linear", blobs, algorithm="es", generations=1)
    assert result.archive is None
    with pytest.raises(dn.InputError, match="no archive"):
        dn.plots.archive(result)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ribs.archives", None)
    with pytest.raises(dn.DeapNetsError, match="'qd' extra"):
        run_small()


@pytest.mark.parametrize("shape", [(5,), (5, 4), (5, 4, 3)])
def test_the_heat_map_shows_the_best_score_at_each_position(shape):
    def compute_cost_and_measures(model):
        return compute_cost(model)[0], weights(model)[: len(shape)].tanh()

    ranges = [(-1, 1)] * len(shape)
    box = create_box(compute_cost_and_measures, maximize=False, measure_ranges=ranges)
    result = dn.evolve(nn.Linear(4, 1), box, **SMALL | {"archive_shape": shape, "generations": 2})
    expected = np.full((4 if shape[1:] else 1, 5), np.nan)
    for elite in result.archive:
        column, row, *_ = *np.unravel_index(elite["index"], shape), 0
        expected[row, column] = np.fmin(expected[row, column], elite["score"])
    with draw_off_screen():
        mesh = dn.plots.archive(result).collections[0]
    np.testing.assert_equal(mesh.get_array().filled(np.nan), expected)
    with pytest.raises(dn.InputError, match="different measures"):
        dn.plots.archive(result, x=4)


def test_saved_figures_include_the_archive(tmp_path):
    run_small(out=tmp_path, generations=2)
    names = {path.stem for path in dn.plots.save_figures(tmp_path, format="svg")}
    assert names >= {"archive", "curves-coverage", "curves-qd_score"}
