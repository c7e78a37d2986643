"""Saved runs are reused only if the current call would produce them again."""

import random
import shutil
from functools import partial

import pandas as pd
import pytest
import torch
from deap import tools
from support import FIXTURES
from torch import nn

import deap_nets as dn


@pytest.fixture
def compare(tmp_path):
    """`compare` on a black box, with one output directory."""

    def run(fitness, methods=("es",), **options):
        torch.manual_seed(0)
        budget = {} if "time_limit" in options else {"generations": 3}
        options = {"seeds": 1, "population": 4, "processes": 1, **budget, **options}
        box = dn.BlackBox(fitness, maximize=False)
        return dn.compare(nn.Linear(2, 1), box, methods, out=tmp_path, figures=False, **options)

    return run


def compute_distance(model, target=3):
    return (model.weight - target).square().sum()


@pytest.mark.parametrize("budget", [{}, {"time_limit": 0.05}])
@pytest.mark.parametrize("make_container", [dict, pd.DataFrame])
def test_a_change_in_what_the_function_reads_is_an_error(make_container, budget, compare):
    parameters = make_container({"target": [3.0]})

    def fitness(model):
        return compute_distance(model, parameters["target"][0])

    first = compare(fitness, **budget)
    assert compare(fitness, **budget).to_dataframe().equals(first.to_dataframe())
    parameters["target"] = [4.0]
    with pytest.raises(dn.InputError, match="saved runs of 'es' cannot be reused"):
        compare(fitness, **budget)


def test_a_change_that_affects_only_good_solutions_is_an_error(compare):
    goal = {"bonus": 1}

    def fitness(model):
        distance = compute_distance(model)
        return distance - goal["bonus"] * (distance < 0.01)

    study = compare(fitness, ["cma"], generations=60, population=8)
    assert study.results["cma"][0].metrics["test_score"] < 0
    goal["bonus"] = 2
    with pytest.raises(dn.InputError, match="cannot be reused"):
        compare(fitness, ["cma"], generations=60, population=8)


def test_a_changed_operator_is_an_error_under_a_time_limit(compare):
    parameters = {"sigma": 0.1}

    def mutate(individual):
        return tools.mutGaussian(individual, 0, parameters["sigma"], 1)

    call = partial(compare, compute_distance, {"own": {"mutation": mutate}}, population=30)
    call(time_limit=0.05)
    parameters["sigma"] = 0.2
    with pytest.raises(dn.InputError, match="cannot be reused"):
        call(time_limit=0.05)


def test_an_unfinished_run_is_not_continued_with_a_changed_function(compare):
    def interrupt(_state):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(compute_distance, callback=interrupt)
    with pytest.raises(dn.InputError, match="cannot be reused"):
        compare(partial(compute_distance, target=4), callback=lambda _state: None)


def test_rewritten_code_with_the_same_effect_is_no_change(compare):
    first = compare(compute_distance)
    second = compare(lambda model: ((3 - model.weight) ** 2).sum())
    assert second.to_dataframe().equals(first.to_dataframe())


def test_a_function_with_its_own_noise_needs_verify_false(compare):
    generator = random.Random(0)

    def fitness(model):
        return compute_distance(model) + generator.random()

    first = compare(fitness)
    with pytest.raises(dn.InputError, match="verify=False"):
        compare(fitness)
    assert compare(fitness, verify=False).to_dataframe().equals(first.to_dataframe())


def test_a_study_of_version_0_3_0_is_checked_and_continued(compare, tmp_path):
    def shift(individual):
        individual[0] += 0.5
        return (individual,)

    shutil.copytree(FIXTURES / "study-0.3.0", tmp_path, dirs_exist_ok=True)
    saved = pd.read_csv(tmp_path / "runs.csv")
    methods = {"es": "es", "shift": {"mutation": shift}}
    with pytest.raises(dn.InputError, match="generations was 3 and is 4"):
        compare(compute_distance, methods, generations=4)
    with pytest.raises(dn.InputError, match="cannot be reused"):
        compare(partial(compute_distance, target=4), methods)
    frame = compare(compute_distance, methods, seeds=2).to_dataframe()
    assert frame.seed.tolist() == [0, 1, 0, 1]
    assert frame.seconds[frame.seed == 0].tolist() == pytest.approx(saved.seconds.tolist())
