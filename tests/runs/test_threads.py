"""Runs share a process with each other and with their caller."""

import gc
import pickle
import platform
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import OwnNet, assert_same_run, get_small_options
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import deap_nets as dn
from deap_nets.algorithms.covariance import FullCovariance
from deap_nets.system.devices import limit_torch_threads
from deap_nets.system.products import matmul_batched, matmul_transposed


def get_process_state():
    generators = (
        random.getstate(),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )
    return *generators, gc.get_threshold(), torch.get_num_threads(), nn.Module.__call__


@pytest.mark.parametrize("names", [("ga", "steady-state"), ("memetic", "ring")])
def test_concurrent_runs_equal_sequential_ones(names, blobs):
    model, barrier = OwnNet(5, 3), threading.Barrier(2, timeout=60)

    def run(name, callback=None):
        return dn.evolve(model, blobs, callback=callback, **get_small_options(name, seed=len(name)))

    before = get_process_state()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, names, [lambda _: barrier.wait() < 0] * 2))
    assert get_process_state() == before
    for name, result in zip(names, results, strict=True):
        assert_same_run(result, run(name))


def test_reading_a_model_patches_no_other_threads_modules(blobs):
    calls = set()

    class RecordingNet(OwnNet):
        def forward(self, x):
            calls.add(nn.Module.__call__)
            return super().forward(x)

    assert dn.make_toolbox(RecordingNet(5, 3), blobs).evaluator.problem.network.path == "stacked"
    assert calls == {nn.Module.__call__}


def test_an_unpickled_toolbox_preserves_the_thread_count(blobs):
    toolbox = pickle.loads(pickle.dumps(dn.make_toolbox("linear", blobs)))
    toolbox.evaluator.pid = -1
    with limit_torch_threads(2):
        toolbox.evaluate(toolbox.individual())
        assert torch.get_num_threads() == 2


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs oneDNN")
@pytest.mark.parametrize("units", [2, 5, 7, 10, 33])
@pytest.mark.parametrize("count", [1, 3])
def test_products_have_the_same_bits_on_any_number_of_threads(units, count):
    weights, x = torch.randn(count, units, 64), torch.randn(count, 64, 100)

    def compute_products(threads):
        with limit_torch_threads(threads):
            return torch.cat(
                [matmul_transposed(weights[0], x[0].T)[None], matmul_batched(weights, x)]
            )

    assert torch.equal(compute_products(1), compute_products(2))
    assert torch.equal(compute_products(1), compute_products(4))


def test_cma_limits_blas_threads_only_during_its_update(blobs, monkeypatch):
    def get_blas_thread_counts():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    thread_counts, original_update = [], FullCovariance.update
    monkeypatch.setattr(
        FullCovariance,
        "update",
        lambda *call: thread_counts.append(get_blas_thread_counts()) or original_update(*call),
    )
    with threadpool_limits(2, "blas"):
        before = get_blas_thread_counts()
        dn.evolve("linear", blobs, algorithm="cma", generations=2)
        assert get_blas_thread_counts() == before
    assert [min(each, default=1) for each in thread_counts] == [1, 1]
