"""A real scheduler and real workers, on loopback."""

import json
import operator
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from deap import tools
from support import assert_same_run, get_small_options, weights
from torch import nn

import deap_nets as dn
from deap_nets.system.devices import limit_torch_threads

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
CONNECT_TIMEOUT = "distributed.comm.timeouts.connect"
STARTUP_TIMEOUT = 180


@pytest.fixture(autouse=True)
def _more_threads_than_a_worker():
    with limit_torch_threads(2):
        yield


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


class Cluster(ExitStack):
    def __init__(self, workers):
        super().__init__()
        self.address = find_free_address()
        self.scheduler = self.launch(
            "scheduler", "--host", self.address, "--dashboard-address", "127.0.0.1:0"
        )
        self.workers = [self.add_worker() for _ in range(workers)]
        self.client = distributed.Client(
            self.address, timeout=STARTUP_TIMEOUT, set_as_default=False
        )
        self.callback(self.close_client)
        self.client.wait_for_workers(workers, timeout=STARTUP_TIMEOUT)

    def close_client(self):
        with suppress(TimeoutError):  # if the test has killed the scheduler
            self.client.close(timeout=1)

    def launch(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--no-dashboard"]
        process = self.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.callback(process.kill)
        return process

    def add_worker(self):
        local = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
        return self.launch("worker", self.address, "--nthreads", "1", "--no-nanny", *local)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as started:
        yield started


@pytest.mark.parametrize("name", ["ga", "memetic", "nsga2-lamarck", "ring", "es"])
def test_workers_give_the_local_result(name, cluster, digits, tmp_path):
    remote = dn.evolve(
        "mlp", digits, scheduler=cluster.address, out=tmp_path, **get_small_options(name)
    )
    assert_same_run(remote, dn.evolve("mlp", digits, **get_small_options(name)))
    assert json.loads((tmp_path / "result.json").read_text())["workers"] == 2
    held = cluster.client.run(lambda dask_worker: [n for n in dask_worker.plugins if "deap" in n])
    assert not any(held.values())


@pytest.fixture
def submitted_tasks(cluster, monkeypatch):
    """The worker and the bytes of each task that is submitted."""
    tasks, submit = [], cluster.client.submit

    def record_task(function, *arguments, **options):
        tasks.append((options["workers"][0], len(pickle.dumps(arguments))))
        return submit(function, *arguments, **options)

    monkeypatch.setattr(cluster.client, "submit", record_task)
    return tasks


@pytest.fixture
def several_blocks(monkeypatch):
    """Split each generation into several blocks, as for an expensive model."""
    monkeypatch.setattr("deap_nets.problems.supervised.chunking.PERTURBATION_MULTIPLY_ADDS", 0)


def get_wide_options(name, **changes):
    """Return the options of a run whose genome takes 300 kB."""
    return get_small_options(
        name, **{"hidden": [1000], "generations": 4, "population": 9} | changes
    )


def clear_after_first_generation(submitted_tasks):
    return lambda state: submitted_tasks.clear() if state.generation == 1 else None


@pytest.mark.parametrize("name", ["ga", "es"])
@pytest.mark.parametrize("options", [{}, {"conditioning": False}, {"bounds": (-0.1, 0.1)}])
def test_only_seeds_are_sent(name, options, cluster, digits, submitted_tasks, several_blocks):
    run_options = {
        "client": cluster.client,
        "callback": clear_after_first_generation(submitted_tasks),
    }
    remote = dn.evolve("mlp", digits, **run_options, **get_wide_options(name, **options))
    assert_same_run(remote, dn.evolve("mlp", digits, **get_wide_options(name, **options)))
    assert sorted(Counter(worker for worker, _ in submitted_tasks).values()) == [3, 3]
    assert max(size for _, size in submitted_tasks) < 5000


def test_a_single_block_stays_with_the_worker_that_has_its_mean(cluster, digits, submitted_tasks):
    run_options = {
        "client": cluster.client,
        "callback": clear_after_first_generation(submitted_tasks),
    }
    dn.evolve("mlp", digits, **run_options, **get_wide_options("es"))
    assert (len(submitted_tasks), max(size for _, size in submitted_tasks) < 5000) == (3, True)


def test_a_worker_whose_copy_differs_receives_the_mean(
    cluster, digits, submitted_tasks, several_blocks
):
    def corrupt_mean(dask_worker):
        (plugin,) = (each for name, each in dask_worker.plugins.items() if "deap" in name)
        plugin.replica.mean[0] += 1

    def disturb_workers(state):
        if state.generation == 2:
            submitted_tasks.clear()
            cluster.client.run(corrupt_mean, workers=[min(cluster.client.nthreads())])

    remote = dn.evolve(
        "mlp", digits, client=cluster.client, callback=disturb_workers, **get_wide_options("es")
    )
    assert_same_run(remote, dn.evolve("mlp", digits, **get_wide_options("es")))
    assert sum(size > 300_000 for _, size in submitted_tasks) == 1


def test_two_runs_on_one_cluster_do_not_mix(cluster, digits, submitted_tasks, several_blocks):
    def run(seed, **run_options):
        return dn.evolve("mlp", digits, seed=seed, **run_options, **get_wide_options("ga"))

    def interrupt(state):
        if state.generation == 2:
            assert_same_run(run(2, client=cluster.client), run(2))
            submitted_tasks.clear()

    assert_same_run(run(1, client=cluster.client, callback=interrupt), run(1))
    assert max(size for _, size in submitted_tasks) < 5000


@pytest.mark.parametrize("has_own_map", [False, True])
def test_a_toolbox_evolves_on_workers(has_own_map, cluster, digits, submitted_tasks):
    model = nn.Sequential(nn.Linear(64, 50), nn.ReLU(), nn.Linear(50, 10))
    toolbox = dn.make_toolbox(model, digits)
    local, scorer = dn.evolve(toolbox, **get_small_options("es")), dn.dask_map(cluster.client)
    if has_own_map:
        toolbox.register("map", scorer)
    run_options = {"client": None if has_own_map else cluster.client}
    remote = dn.evolve(
        toolbox,
        callback=clear_after_first_generation(submitted_tasks),
        **run_options,
        **get_small_options("es"),
    )
    scorer.close()
    assert_same_run(remote, local)
    assert max(size for _, size in submitted_tasks) < weights(local.model).nbytes


def test_own_operators_reach_the_islands(cluster, digits):
    def shrink(individual):
        individual.genes[random.randrange(len(individual))] *= 0.5
        return (individual,)

    options = get_small_options("ring", generations=2, crossover=tools.cxTwoPoint, mutation=shrink)
    remote = dn.evolve("linear", digits, client=cluster.client, **options)
    assert_same_run(remote, dn.evolve("linear", digits, **options))


def test_eight_workers_in_threads_share_100_children(digits, several_blocks):
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    threads = {"processes": False, "threads_per_worker": 1, "set_as_default": False}
    with distributed.Client(n_workers=8, **loopback, **threads) as client:
        for name in ("ga", "ring"):
            options = get_small_options(name, generations=2, population=100 if name == "ga" else 8)
            remote = dn.evolve("mlp", digits, client=client, **options)
            assert_same_run(remote, dn.evolve("mlp", digits, **options))
            assert remote.metrics["workers"] == {"ga": 8, "ring": 4}[name]


def test_dasks_threads_do_not_use_the_global_generator(cluster, blobs):
    toolbox = dn.make_toolbox(nn.Linear(5, 3), blobs, client=cluster.client)
    for _ in range(2):
        toolbox.map(toolbox.evaluate, toolbox.population(n=2))
    before = random.getstate(), cluster.client.run(lambda: random.getstate())
    time.sleep(1.2)  # a few heartbeats
    assert (random.getstate(), cluster.client.run(lambda: random.getstate())) == before
    toolbox.map.func.close()


def test_a_notebooks_model_and_objective_under_a_toolbox(cluster, blobs):
    class Local(nn.Linear):
        def forward(self, x):
            return super().forward(x.sin())

    hinge = dn.Objective(lambda outputs, y: nn.functional.multi_margin_loss(outputs, y))
    toolbox = dn.make_toolbox(Local(5, 3), blobs, objectives=[hinge])
    local_population = toolbox.population(n=4)
    remote_population = list(map(toolbox.clone, local_population))
    expected = dn.lamarckian(toolbox.map)(toolbox.evaluate, local_population)
    assert (
        dn.lamarckian(dn.dask_map(cluster.client))(toolbox.evaluate, remote_population) == expected
    )
    assert remote_population == local_population


@pytest.mark.slow
@pytest.mark.parametrize("name", ["memetic", "ga"])
def test_a_worker_that_dies_and_one_that_joins_change_nothing(
    name, cluster, digits, several_blocks
):
    def disturb_workers(state):
        if state.generation == 3:
            cluster.workers.pop(0).kill()
        if state.generation == 6:
            cluster.workers.append(cluster.add_worker())
            cluster.client.wait_for_workers(2, timeout=STARTUP_TIMEOUT)

    remote = dn.evolve(
        "mlp", digits, client=cluster.client, callback=disturb_workers, **get_small_options(name)
    )
    assert_same_run(remote, dn.evolve("mlp", digits, **get_small_options(name)))
    assert remote.metrics["workers"] == 3


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_a_run_waits_for_a_delayed_scheduler(cluster, digits):
    def suspend_scheduler(state):
        if state.generation == 2:
            cluster.scheduler.send_signal(signal.SIGSTOP)
            threading.Timer(5.5, cluster.scheduler.send_signal, [signal.SIGCONT]).start()

    options = get_small_options("es", generations=3)
    remote = dn.evolve("mlp", digits, client=cluster.client, callback=suspend_scheduler, **options)
    assert_same_run(remote, dn.evolve("mlp", digits, **options))


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_the_mean_may_be_a_tensor_or_an_array(convert, cluster, submitted_tasks):
    context = SimpleNamespace(noise=SimpleNamespace(move_mean=operator.add))
    mean = convert([0.0] * 10_000)
    with closing(dn.dask_map(cluster.client).executor) as executor:
        for update in (None, (2.0,)):
            submitted_tasks.clear()
            mean = mean + 2.0
            executor.set_mean(context, mean, update)
            results = executor.run(context, lambda _, mean: (type(mean), float(mean[0])), [(mean,)])
    assert results == [(type(mean), 4.0)]
    assert max(size for _, size in submitted_tasks) < 5000


@pytest.mark.slow
def test_a_lost_scheduler_leaves_a_checkpoint(digits, tmp_path):
    with Cluster(1) as temporary_cluster:

        def kill(state):
            if state.generation == 4:
                temporary_cluster.scheduler.kill()
                temporary_cluster.scheduler.wait()
                temporary_cluster.enter_context(dask.config.set({CONNECT_TIMEOUT: 1}))

        with pytest.raises(dn.ClusterError, match=temporary_cluster.address):
            dn.evolve(
                "linear",
                digits,
                scheduler=temporary_cluster.address,
                callback=kill,
                out=tmp_path,
                **get_small_options("steady-state"),
            )
    assert dn.load_run(tmp_path).logbook[-1]["generation"] == 4
    assert_same_run(
        dn.resume(tmp_path), dn.evolve("linear", digits, **get_small_options("steady-state"))
    )


def test_an_unreachable_scheduler_is_a_clear_error(cli):
    with dask.config.set({CONNECT_TIMEOUT: 0.5}):
        status, _, errors = cli("train", "--scheduler", find_free_address())
    assert (status, "Cannot reach a Dask scheduler" in errors) == (1, True)


@pytest.mark.slow
def test_a_local_cluster(digits):
    environment = dict(os.environ)
    assert_same_run(
        *(
            dn.evolve("linear", digits, **get_small_options("ga", **run_options))
            for run_options in ({"workers": 2}, {})
        )
    )
    assert dict(os.environ) == environment


def test_a_missing_extra_names_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    for name in ("cluster", "dask_setup"):
        monkeypatch.delitem(sys.modules, f"deap_nets.executors.{name}", raising=False)
    assert 'pip install ".[dask]"' in cli("train", "--workers", 2)[2]
