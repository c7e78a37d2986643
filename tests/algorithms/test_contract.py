"""The contract that every algorithm has to satisfy."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from support import (
    ALGORITHM_OPTIONS,
    assert_same_run,
    compute_plain_loss,
    get_small_options,
    weights,
)
from torch import nn

import deap_nets as dn
from deap_nets.problems.batches import Batch

pytestmark = pytest.mark.parametrize("name", ALGORITHM_OPTIONS)


def test_it_learns_and_reports_what_plain_torch_measures(name, blobs):
    # Most of a front is spent on small weights, so it needs more members to hold a good model.
    size = {"population": 32} if name == "nsga2" else {}
    result = dn.evolve(nn.Linear(5, 3), blobs, **get_small_options(name, generations=60, **size))
    assert type(result.model) is nn.Linear
    assert result.metrics["train_accuracy"] > max(0.7, result.logbook[0]["train_accuracy"] - 0.1)
    for split, (x, y) in blobs.splits.items():
        assert result.metrics[f"{split}_accuracy"] == (
            result.model(x).argmax(1) == y
        ).sum().item() / len(y)
    if "validation_loss" in result.metrics:
        assert result.metrics["test_loss"] == pytest.approx(
            compute_plain_loss(result.model, blobs.test), rel=1e-6
        )
        losses = result.logbook.select("validation_loss")
        assert result.metrics["validation_loss"] == pytest.approx(min(losses), rel=1e-5)
        assert min(losses) < losses[0]


def test_a_seeded_run_repeats_and_preserves_global_state(name, blobs):
    options = (
        get_small_options(name)
        if "nsga2" in name
        else get_small_options(name, objectives=["accuracy"])
    )  # many ties
    model = nn.Linear(5, 3)
    before = (
        weights(model),
        random.getstate(),
        torch.get_rng_state(),
        np.random.get_state()[1].copy(),
        gc.get_threshold(),
    )
    first = dn.evolve(model, blobs, **options)
    assert torch.equal(weights(model), before[0])
    assert model.training
    assert random.getstate() == before[1]
    assert torch.equal(torch.get_rng_state(), before[2])
    assert (np.random.get_state()[1] == before[3]).all()
    assert gc.get_threshold() == before[4]
    with_random_callback = dn.evolve(
        nn.Linear(5, 3), blobs, callback=lambda _: random.random() > 1, **options
    )
    assert_same_run(first, with_random_callback)
    assert not torch.equal(
        weights(first.model), weights(dn.evolve(model, blobs, seed=1, **options).model)
    )


def test_test_rows_do_not_influence_the_run(name, blobs):
    other = dn.Dataset(
        train=blobs.train, validation=blobs.validation, test=(-blobs.test.x, blobs.test.y)
    )
    assert_same_run(
        *(dn.evolve("linear", data, **get_small_options(name)) for data in (blobs, other))
    )


def test_a_resumed_run_equals_an_uninterrupted_one(name, blobs, tmp_path):
    options = get_small_options(name, log_every=2)
    stopped = dn.evolve(
        "mlp", blobs, out=tmp_path, callback=lambda state: state.generation == 5, **options
    )
    assert (stopped.stopped, stopped.metrics["generations"]) == ("callback", 5)
    assert_same_run(dn.resume(tmp_path, data=blobs), dn.evolve("mlp", blobs, **options))


def test_genes_are_real_weights_and_no_score_is_stale(name, blobs):
    states = []
    objectives = ["loss", "sum-of-squares"] if "nsga2" in name else ["loss"]
    result = dn.evolve(
        "mlp", blobs, callback=states.append, **get_small_options(name, objectives=objectives)
    )
    assert [state.generation for state in states] == list(range(1, 11))
    for state in states[::3]:
        uses_all_rows = name == "adam" or "nsga2" in name
        rows = slice(None) if uses_all_rows else Batch(32, 0, state.generation).rows(90)
        for each in [state.best] + ([] if name == "baldwin" else state.population):
            loss = compute_plain_loss(
                result.to_model(each), [tensor[rows] for tensor in blobs.train]
            )
            assert each.fitness.values[0] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_tiny_population_keeps_its_size(name, size, blobs):
    sizes, options = set(), get_small_options(name, generations=3)
    options |= {} if name == "adam" else {"population": size}
    dn.evolve("linear", blobs, callback=lambda state: sizes.add(len(state.population)), **options)
    assert sizes == {options.get("population", 1) * options.get("islands", 1)}


def test_buffers_and_frozen_parameters_are_unchanged(name, blobs):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
    model(blobs.train.x)
    model[3].bias.requires_grad_(False)
    before, sizes = copy.deepcopy(model.state_dict()), set()
    result = dn.evolve(
        model, blobs, callback=lambda state: sizes.add(len(state.best)), **get_small_options(name)
    )
    same = {
        key for key, value in result.model.state_dict().items() if torch.equal(value, before[key])
    }
    assert same >= {"3.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert "3.weight" not in same
    assert sizes == {24 + 8 + 12}
    assert not result.model[3].bias.requires_grad


def test_nan_scores_rank_last_and_all_nan_raises(name, blobs):
    if name == "units":
        pytest.skip("it scores single rows, which its own tests make fail")

    def compute_loss_or_nan(outputs, targets):
        loss = nn.functional.cross_entropy(outputs, targets)
        return loss * (torch.nan if 1e5 * loss.item() % 4 < 1 else 1)

    def build_options(function):
        extra = ["sum-of-squares"] if "nsga2" in name else []
        return get_small_options(name, objectives=[dn.Objective(function), *extra], seed=2)

    result = dn.evolve("linear", blobs, **build_options(compute_loss_or_nan))
    assert weights(result.model).isfinite().all()
    assert np.isfinite([member.fitness.values for member in result.front]).all()
    with pytest.raises(dn.InputError, match="Every individual scored NaN"):
        dn.evolve("linear", blobs, **build_options(lambda outputs, _: outputs.sum() * torch.nan))
