import gc
import pickle
import random

import joblib
import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import OwnNet
from torch import nn

from deap_nets import EvolutionaryClassifier, EvolutionaryRegressor, evolve

QUICK = {"generations": 40, "population": 20, "random_state": 0}


@parametrize_with_checks([EvolutionaryClassifier(**QUICK), EvolutionaryRegressor(**QUICK)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_an_unscaled_table():
    x, y = load_breast_cancer(return_X_y=True)
    assert cross_val_score(EvolutionaryClassifier(random_state=0), x, y, cv=2).mean() > 0.95


@pytest.mark.parametrize(
    ("rows", "parameters", "expected_sizes"),
    [(100, {}, [85, 100]), (100, {"algorithm": "ga"}, [85]), (5000, {}, [4250])],
)
def test_the_default_algorithm_refits_on_all_rows_of_a_small_table(
    rows, parameters, expected_sizes, monkeypatch
):
    def record_run(model, data, **options):
        sizes.append(len(data.train.y))
        results.append(evolve(model, data, **options))
        return results[-1]

    sizes, results, x = [], [], np.random.default_rng(0).normal(size=(rows, 60))
    monkeypatch.setattr("deap_nets.estimator.evolve", record_run)
    fitted = EvolutionaryRegressor(generations=60, random_state=0, **parameters)
    fitted.fit(x[:, 1:], x[:, 0] + x[:, 1])
    assert sizes == expected_sizes
    assert fitted.result_ is results[-1]
    if len(results) > 1:
        assert results[1].metrics["generations"] == results[0].metrics["best_generation"] < 60


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(PCA(8), EvolutionaryClassifier("mlp", hidden=[8], random_state=0))
    grid = GridSearchCV(pipeline, {"evolutionaryclassifier__generations": [1, 100]}, cv=2)
    grid.fit(*load_wine(return_X_y=True, as_frame=True))
    assert list(grid.best_params_.values()) == [100]
    assert grid.best_score_ > 0.85


def test_one_sigmoid_output():
    x, y = load_breast_cancer(return_X_y=True)
    classifier = EvolutionaryClassifier(nn.Sequential(nn.Linear(30, 1), nn.Sigmoid()), **QUICK)
    assert classifier.fit(x, y).score(x, y) > 0.97


def test_unused_outputs_give_no_columns():
    x, y = load_wine(return_X_y=True)
    classifier = EvolutionaryClassifier(nn.Linear(13, 5), **QUICK).fit(x, y + 7)
    assert classifier.predict_proba(x).shape == (178, 3)
    assert classifier.score(x, y + 7) > 0.95


def test_several_targets_keep_their_units():
    x, y = load_diabetes(return_X_y=True)
    y = np.c_[y * 1000, x[:, 0] / 1000]
    score = EvolutionaryRegressor(generations=150, random_state=0).fit(x, y).score(x, y)
    assert score > LinearRegression().fit(x, y).score(x, y) - 0.02


@pytest.mark.parametrize("kind", [np.uint8, float])
@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 1), (1, 8, 8)])
def test_images(kind, shape):
    x, y = load_digits(n_class=2, return_X_y=True)
    x = (x * 15).astype(kind).reshape(-1, *shape)
    classifier = EvolutionaryClassifier("cnn", hidden=[2], **QUICK).fit(x, y)
    assert pickle.loads(pickle.dumps(classifier)).score(x, y) > 0.95


@pytest.mark.parametrize("kind", [EvolutionaryClassifier, EvolutionaryRegressor])
def test_token_ids(kind):
    ids = np.random.default_rng(0).integers(0, 6, (100, 2))
    model, y = nn.Sequential(nn.Embedding(6, 3), nn.Flatten(), nn.Linear(6, 1)), ids[:, 0] % 2
    assert kind(model, **QUICK).fit(ids, y).score(ids, y) > 0.9


def test_threads_give_the_serial_scores_and_restore_the_process_state():
    def get_process_state():
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return *generators, torch.get_rng_state().tolist(), gc.get_threshold(), gc.isenabled()

    x, y = load_digits(n_class=3, return_X_y=True)
    classifier, before = EvolutionaryClassifier(OwnNet(64, 3), **QUICK), get_process_state()
    with joblib.parallel_config(backend="threading"):
        threaded = cross_val_score(classifier, x, y, cv=3, scoring="neg_log_loss", n_jobs=3)
    assert get_process_state() == before
    assert (threaded == cross_val_score(classifier, x, y, cv=3, scoring="neg_log_loss")).all()
