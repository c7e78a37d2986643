"""Worker processes keep their copy of the problem, close it, and never block a forced stop."""

import os
import signal
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from support import assert_same_run
from torch import nn

import deap_nets as dn
from deap_nets.executors.pool import Pool


@pytest.fixture(params=["pool", "dask"])
def executor(request):
    if request.param == "pool":
        started = Pool(2)
    else:
        pytest.importorskip("distributed")
        from deap_nets.executors.cluster import Cluster

        started = Cluster.start(1)
    with closing(started):
        yield started


@pytest.mark.slow
def test_a_worker_whose_memory_grows_keeps_the_problem(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1e7")  # 300 MB by default
    parent_pid, tables = os.getpid(), []

    def fitness(model):
        if os.getpid() != parent_pid and not tables:
            tables.append(np.ones(5_000_000))
            time.sleep(1.1)  # loky measures a worker's memory once a second
        return model.weight.square().sum()

    def run(processes):
        torch.manual_seed(0)
        box = dn.BlackBox(fitness, maximize=False)
        return dn.evolve(nn.Linear(2, 1), box, algorithm="es", generations=3, processes=processes)

    assert_same_run(run(2), run(1))


def test_a_worker_closes_its_context_after_a_task_has_failed(executor, tmp_path):
    class Context(list):  # not hashable, unlike a problem
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    context = Context()
    worker_pid = executor.run(context, lambda _: os.getpid(), [(), ()])[1]
    with pytest.raises(ZeroDivisionError):
        executor.run(context, lambda _, divisor: 1 / divisor, [(0,), (1,)])
    executor.close()
    assert [path.name for path in tmp_path.iterdir()] == [str(worker_pid)]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_a_keyboard_interrupt_does_not_wait_for_a_hung_worker(executor, tmp_path):
    parent_pid = os.getpid()

    def hang_in_worker(_context):
        if os.getpid() != parent_pid:
            (tmp_path / str(os.getpid())).touch()
            os.kill(parent_pid, signal.SIGINT)
            time.sleep(3600)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            executor.run(None, hang_in_worker, [(), ()])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    executor.close()
    (marker,) = tmp_path.iterdir()
    assert not psutil.pid_exists(int(marker.name))
