"""Whole runs on a GPU. They skip without one, and the scoring tests also run on any that exists."""

import numpy as np
import pytest
import torch
from support import ALGORITHM_OPTIONS, GPUS, assert_same_run, compute_plain_loss, get_small_options
from torch import nn
from zoo import random_data

import deap_nets as dn

pytestmark = pytest.mark.parametrize("gpu", GPUS)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
@pytest.mark.parametrize("name", ALGORITHM_OPTIONS)
def test_a_resumed_run_equals_one_go_and_reports_what_the_cpu_measures(
    name, model, gpu, digits, tmp_path
):
    options = get_small_options(name, device=gpu, log_every=2)
    dn.evolve(model, digits, out=tmp_path, callback=lambda state: state.generation == 5, **options)
    result = dn.resume(tmp_path, device=gpu)
    assert_same_run(result, dn.evolve(model, digits, **options))
    right = result.model(digits.test.x).argmax(1) == digits.test.y
    assert result.metrics["test_accuracy"] == right.sum().item() / len(right)


@pytest.mark.parametrize("algorithm", ["ga", "memetic", "adam"])
def test_a_run_moves_between_gpu_and_cpu(algorithm, gpu, digits, tmp_path):
    dn.evolve("mlp", digits, algorithm=algorithm, generations=3, device=gpu, out=tmp_path)
    dn.resume(tmp_path, generations=5, device="cpu")
    result = dn.resume(tmp_path, generations=7, device=gpu)
    expected = compute_plain_loss(result.model, digits.test)
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)


def test_wide_convolutions_keep_float32_precision_and_the_callers_settings(gpu):
    data, before = random_data((32, 12, 12), rows=256), torch.backends.cudnn.deterministic
    model = dn.build_model("cnn", data.shape, 3, [64, 64])
    toolbox = dn.make_toolbox(model, data, device=gpu, init="uniform", bounds=(-1, 1))
    population = toolbox.population(n=4)
    expected = [compute_plain_loss(toolbox.to_model(each), data.train) for each in population]
    np.testing.assert_allclose(
        np.ravel(toolbox.map(toolbox.evaluate, population)), expected, rtol=5e-6
    )
    assert torch.backends.cudnn.deterministic == before


def test_a_model_and_data_on_the_gpu_stay_there(gpu, blobs):
    model = nn.Linear(5, 3).to(gpu)
    x, y = (part.to(gpu) for part in blobs.train)
    result = dn.evolve(model, dn.load_data((x, y)), init="model", generations=20, device=gpu)
    assert model.weight.device.type == gpu
    assert (result.predict(x) == blobs.train.y.numpy()).mean() > 0.7


def test_your_objective_can_use_tensors_of_its_own_and_numpy(gpu, blobs):
    costs = torch.tensor([[0.0, 1, 1], [5, 0, 5], [1, 1, 0]])
    objectives = [
        dn.Objective(lambda outputs, y: costs[y, outputs.argmax(1)].mean(), name="cost"),
        dn.Objective(lambda outputs, y: np.mean(np.argmax(outputs.numpy(), 1) != y.numpy())),
    ]
    result = dn.evolve("linear", blobs, objectives=objectives, generations=30, device=gpu)
    assert result.metrics["train_cost"] < result.logbook[0]["train_cost"]


@pytest.mark.parametrize("backbone", ["cnn", "autoencoder"])
def test_stage_one_repeats_and_its_model_predicts_on_the_cpu(
    backbone, gpu, digits, tmp_path, monkeypatch
):
    def run(cache):
        monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path / cache))
        options = {"pretrain_epochs": 2, "generations": 10, "last_block": True, "population": 8}
        return dn.evolve("linear", digits, backbone=backbone, device=gpu, **options)

    result = run("first")
    expected = compute_plain_loss(result.model, (digits.test.x.view(-1, 1, 8, 8), digits.test.y))
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert_same_run(result, run("second"))
