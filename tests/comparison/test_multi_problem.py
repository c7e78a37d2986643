"""Comparisons across problems, against SciPy on the same numbers."""

import sys
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from deap import tools
from scipy import stats
from torch import nn

import deap_nets as dn
from deap_nets.comparison.multi_problem import MultiProblemStudy

METHODS = ["es", "ga", "pso", "cma"]
FAST_OPTIONS = {"generations": 2, "population": 6, "processes": 1, "figures": False}


def make_study(scores, maximize):
    """Return a study whose `scores` are indexed by problem, method and seed."""
    studies = {}
    for index, problem_scores in enumerate(scores):
        results = {
            name: [SimpleNamespace(metrics={"test_score": score}) for score in values]
            for name, values in zip(METHODS, problem_scores, strict=False)
        }
        studies[f"problem {index}"] = dn.Study(results, None, METHODS[0])
    return MultiProblemStudy(studies, dict.fromkeys(studies, maximize))


def test_one_call_compares_4_methods_on_3_problems_over_5_seeds(blobs):
    pytest.importorskip("gymnasium")
    box = dn.BlackBox(lambda model: (model.weight - 3).square().sum(), maximize=False)
    problems = {
        "blobs": blobs,
        "sphere": (nn.Linear(2, 1), box),
        "cart": dn.Environment(
            "CartPole-v1", max_episode_steps=30, validation_seeds=2, test_seeds=2
        ),
    }
    study = dn.compare("linear", problems, METHODS, **FAST_OPTIONS)
    frame = study.to_dataframe()
    assert len(frame) == 60
    # The sign makes lower values better.
    costs = {"blobs": -frame.test_accuracy, "sphere": frame.test_score, "cart": -frame.test_return}
    samples = np.array(
        [
            [cost[(frame.problem == problem) & (frame.method == name)] for name in METHODS]
            for problem, cost in costs.items()
        ]
    )
    medians, summary = np.median(samples, axis=2), study.summary()
    assert summary.mean_rank.tolist() == pytest.approx(stats.rankdata(medians, axis=1).mean(axis=0))
    assert study.compute_friedman_test() == pytest.approx(
        tuple(stats.friedmanchisquare(*medians.T))
    )
    u_statistics = stats.mannwhitneyu(samples[:, :1], samples[:, 1:], axis=2).statistic
    assert summary.a12.tolist()[1:] == pytest.approx(u_statistics.mean(axis=0) / 25)
    assert "Too few problems for any pair to differ significantly: use 8" in repr(study)


def test_the_output_directory_holds_a_study_of_each_problem_and_is_reused(blobs, tmp_path):
    problems = {"first": blobs, "second": ("mlp", blobs)}
    compare = partial(dn.compare, "linear", problems, ["es"], seeds=1, out=tmp_path, **FAST_OPTIONS)
    study = compare()
    assert (tmp_path / "table.txt").read_text() == f"{study}\n"
    assert (tmp_path / "problems/first/table.txt").read_text() == f"{study.studies['first']}\n"
    assert tmp_path / "figures/scores.svg" in study.save(tmp_path, formats=["svg"])
    assert compare().to_dataframe().equals(study.to_dataframe())


def test_pairwise_tests_are_sign_tests_with_holms_correction():
    scores = np.random.default_rng(0).normal(size=(12, 4, 5)) + np.array([0, 0.2, 1, 4])[:, None]
    tests = make_study(scores, maximize=True).compute_pairwise_tests()
    medians, pairs = np.median(scores, axis=2), list(combinations(range(4), 2))
    wins = [int((medians[:, first] > medians[:, second]).sum()) for first, second in pairs]
    p_values = [stats.binomtest(count, 12).pvalue for count in wins]
    ordered = sorted(p_values)
    for (first, second), count, p_value in zip(pairs, wins, p_values, strict=True):
        steps = [(6 - index) * value for index, value in enumerate(ordered) if value <= p_value]
        row = tests.loc[METHODS[first], METHODS[second]]
        assert (row.wins, row.losses, row.p) == pytest.approx(
            (count, 12 - count, min(1, max(steps)))
        )
    assert tests.loc[("cma", "es"), "p"] == pytest.approx(6 * 2 / 2**12)


def test_ties_share_a_rank_and_a_failed_method_is_last():
    study = make_study([[[1, 1], [1, 1], [0, np.nan], [5, 5]]] * 2, maximize=False)
    assert study.summary().mean_rank.tolist() == [1.5, 1.5, 4, 3]
    assert study.summary().a12.tolist()[1:] == [0.5, 0.5, 0]
    assert make_study(np.ones((2, 3, 2)), maximize=True).compute_friedman_test() == (0, 1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 3, 2), (3, 2, 2)])
def test_a_small_study_has_a_table_without_a_friedman_test(shape):
    table = repr(make_study(np.random.default_rng(0).normal(size=shape), maximize=True))
    assert "mean rank" in table
    assert "Friedman" not in table


def test_each_problem_may_have_its_own_metric(blobs):
    problems = {"by loss": blobs, "by accuracy": blobs}
    study = dn.compare(
        "linear", problems, ["es"], seeds=1, metric={"by loss": "loss"}, **FAST_OPTIONS
    )
    assert study.maximize == {"by loss": False, "by accuracy": True}
    with pytest.raises(dn.InputError, match="Unknown problem 'other'"):
        dn.compare("linear", problems, ["es"], metric={"other": "loss"})


def test_the_table_names_the_differences_that_the_user_did_not_request(blobs):
    def mutate(individual):
        return tools.mutGaussian(individual, 0, 0.1, 0.5)

    methods = {"own": {"mutation": mutate}, "es": {"algorithm": "es", "population": 4}}
    study = dn.compare("linear", {"blobs": blobs}, methods, seeds=1, **FAST_OPTIONS)
    for table in (repr(study), repr(study.studies["blobs"])):
        assert "conditioning is False (own) or True (es)" in table
        assert "population" not in table
    study = dn.compare("linear", blobs, methods, seeds=1, conditioning=False, **FAST_OPTIONS)
    assert "conditioning" not in repr(study)


def test_the_command_takes_data_sets_environments_and_black_boxes(cli, tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_problem.py").write_text(
        "import deap_nets as dn, torch\n"
        "def make(): return torch.nn.Linear(2, 1), dn.BlackBox(lambda model: model.weight.sum())\n"
    )
    problems = "--data digits --env CartPole-v1 --problems own_problem:make"
    options = "--algorithms es pso --seeds 1 --generations 1 --population 4 --no-figures"
    status, output, _ = cli("compare", *problems.split(), *options.split())
    assert status == 0
    assert output.split()[:4] == ["method", "digits", "CartPole-v1", "own_problem:make"]
