"""Run directories of every released format must keep opening. Never regenerate the fixtures."""

import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import FIXTURES, compute_plain_loss

import deap_nets as dn

X = np.sin(np.arange(120.0).reshape(40, 3) ** 2).round(3)
Y = np.array(["no", "yes"])[(X[:, 0] > 0) * 1]
SAVED_RUNS = sorted(FIXTURES.glob("format-[0-9]/*"))


@pytest.mark.parametrize("saved", SAVED_RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_saved_run_loads_and_resumes(saved, tmp_path):
    directory, data = shutil.copytree(saved, tmp_path / "run"), dn.load_data((X, Y))
    result = dn.load_run(directory)
    with (directory / "history.csv").open() as file:
        history = [
            {name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)
        ]
    assert list(result.logbook) == history
    assert bool(result.front) == (saved.name == "nsga2")
    labels = np.array(result.classes)[data.test.y]
    assert (result.predict(data.test.x) == labels).mean() == result.metrics["test_accuracy"]
    if "test_loss" in result.metrics:
        assert compute_plain_loss(result.model, data.test) == pytest.approx(
            result.metrics["test_loss"]
        )
    resumed = dn.resume(directory, data=data, generations=5)
    assert list(resumed.logbook)[:4] == history
    assert resumed.metrics["generations"] == 5


FORMAT_1_RUNS = FIXTURES / "format-1-searches"


@pytest.mark.parametrize(
    "name", ["truncated", "es", "adam", "pso", "operators", "memetic", "islands"]
)
def test_each_algorithm_of_format_1_resumes_from_its_checkpoint(name, tmp_path):
    x = np.tile(X, 100) * np.linspace(1, 50, 300) if name == "truncated" else X
    data = dn.load_data((x, (X[:, 0] > 0) * 1))
    directory = shutil.copytree(FORMAT_1_RUNS / name, tmp_path / "run")
    old = dn.load_run(directory)
    assert compute_plain_loss(old.model, data.test) == pytest.approx(
        old.metrics["test_loss"], rel=1e-5
    )
    assert old.settings["algorithm"] == {"truncated": "ga", "operators": "steady-state"}.get(
        name, name
    )
    unextended = dn.resume(directory, data=data)
    assert unextended.metrics["test_loss"] == pytest.approx(old.metrics["test_loss"], rel=1e-5)
    resumed = dn.resume(directory, data=data, generations=4)
    before, after = resumed.logbook.select("train_loss")[-2:]
    assert after < (before if name != "islands" else 1.1 * before) + 1e-6
    assert dn.resume(directory, data=data, generations=5).metrics["generations"] == 5


@pytest.mark.slow
def test_pickles_of_an_individual_and_an_estimator_open_in_a_fresh_process():
    code = (
        "import pickle, sys; old = pickle.load(sys.stdin.buffer); one = old['individual']\n"
        "assert (list(one), one.fitness.wvalues) == ([1, 2], (0.5,))\n"
        f"now = old['estimator'].predict_proba({X[:3].tolist()})\n"
        "assert abs(now - old['probabilities']).max() < 1e-12"
    )
    pickled = (FORMAT_1_RUNS / "objects.pickle").read_bytes()
    process = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()


def test_a_policy_of_format_2_plays_as_it_did_and_continues(tmp_path):
    pytest.importorskip("gymnasium")
    directory = shutil.copytree(FIXTURES / "format-2-policy", tmp_path / "run")
    old = dn.load_run(directory)
    returns = dn.Environment("CartPole-v1", max_episode_steps=50).play(old, episodes=3)
    assert returns.mean() == pytest.approx(old.metrics["test_return"])
    assert dn.resume(directory, generations=5).metrics["generations"] == 5
