"""Pickles of released versions must keep opening. Never regenerate the fixtures."""

import doctest
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from support import FIXTURES

import deap_nets as dn

X = np.sin(np.arange(120.0).reshape(40, 3) ** 2).round(3)
Y = np.array(["no", "yes"])[(X[:, 0] > 0) * 1]
STORED_CLASSES = [
    "BlackBox",
    "Dataset",
    "DirectResult",
    "Elman",
    "Environment",
    "EvolutionaryClassifier",
    "EvolutionaryRegressor",
    "Fitness",
    "Heaviside",
    "HubEncoder",
    "Individual",
    "MultiProblemStudy",
    "Objective",
    "Policy",
    "Reshape",
    "Result",
    "Study",
]


def load_pickle(name):
    return pickle.loads((FIXTURES / "pickles-0.3.0" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", STORED_CLASSES)
def test_a_pickle_names_no_internal_module(name):
    stored_class = getattr(dn, name)
    pickled = pickle.dumps(stored_class)
    assert b"deap_nets." not in pickled
    assert pickle.loads(pickled) is stored_class


@pytest.mark.parametrize("name", STORED_CLASSES)
def test_the_examples_of_stored_classes(name):
    # pytest skips these, since their `__module__` is not the module that defines them.
    stored_class = getattr(dn, name)
    module_name = (dn._PUBLIC_NAME_MODULES | dn._PICKLED_CLASS_MODULES)[name]
    namespace = vars(sys.modules[f"deap_nets.{module_name}"])
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(stored_class, module=False, globs=namespace):
        runner.run(example)
    assert runner.failures == 0


@pytest.mark.parametrize("name", ["result", "front_result"])
def test_a_result_keeps_its_accuracy_on_its_data_set(name):
    result, data = load_pickle(name), load_pickle("dataset")
    labels = np.array(result.classes)[data.test.y]
    assert (result.predict(data.test.x) == labels).mean() == result.metrics["test_accuracy"]
    assert "2 generations" in repr(result)


@pytest.mark.parametrize("name", ["dataset", "table"])
def test_a_data_set_trains(name):
    assert dn.evolve("linear", load_pickle(name), generations=20).metrics["train_accuracy"] > 0.8


def test_a_result_on_a_table_predicts_from_a_frame():
    frame = pd.DataFrame({"a": X[:, 0], "b": np.array(["x", "y"])[(X[:, 1] > 0) * 1]})
    result, data = load_pickle("table_result"), load_pickle("table")
    correct_count = sum(
        round(result.metrics[f"{name}_accuracy"] * len(getattr(data, name).y))
        for name in ("train", "validation", "test")
    )
    assert (result.predict(frame) == Y).sum() == correct_count


def test_estimators_predict():
    assert load_pickle("classifier").score(X, Y) > 0.6
    assert load_pickle("regressor").score(X, X[:, 0]) > 0


def test_a_policy_keeps_its_return_in_its_environment():
    result, environment = load_pickle("policy_result"), load_pickle("environment")
    assert environment.play(result).mean() == pytest.approx(result.metrics["test_return"])
    assert environment.play(load_pickle("recurrent_policy")).min() >= 8


def test_a_black_box_and_an_objective_keep_their_functions():
    assert load_pickle("objective").name == "x"
    result = dn.evolve(torch.nn.Linear(1, 1), load_pickle("black_box"), generations=1)
    assert result.metrics["generations"] == 1


def test_a_population_can_be_evaluated():
    toolbox = dn.make_toolbox(torch.nn.Linear(3, 2), load_pickle("dataset"))
    values = list(toolbox.map(toolbox.evaluate, load_pickle("population")))
    assert np.isfinite(values).sum() == 3


def test_a_study_keeps_its_table():
    assert {"ga", "es"} <= set(repr(load_pickle("study")).split())
