"""An executor for a Dask cluster. Importing this module needs the `dask` extra."""

import asyncio
import pickle
import threading
import time
import uuid
import warnings
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle

from deap_nets.errors import ClusterError
from deap_nets.executors.base import Executor, Jobs, Mean, Task, close_context, interleave_results
from deap_nets.executors.dask_setup import (
    CPU_COUNT,
    distributed,
    get_dask_timeout,
    open_local_client,
)
from deap_nets.executors.mean_sync import (
    MeanMessage,
    MeanReplica,
    dump_with_references,
    load_with_references,
)
from deap_nets.system.devices import limit_torch_threads
from deap_nets.system.memory import set_malloc_thresholds

# Replaces Dask's timeout for the clean-up after a KeyboardInterrupt or a lost connection.
ABORT_TIMEOUT_SECONDS = 1
_CONNECTION_ERRORS = (OSError, CancelledError, distributed.KilledWorker)
# The tasks of a process share `random` and the module's parameters, so one runs at a time.
_TASK_LOCK = threading.Lock()


@dataclass(eq=False)
class _SharedContext:
    """A context that the workers hold in the plugin `plugin_name`, and its latest mean."""

    context: Any
    plugin_name: str
    is_registered: bool = False
    mean: Mean | None = None
    mean_message: MeanMessage | None = None

    def dump_mean_message(self, include_values: bool) -> bytes | None:
        message = self.mean_message
        if message is None or self.mean is None:
            return None
        return pickle.dumps(message.with_values(self.mean) if include_values else message)


class Cluster(Executor):
    """Sends each context once to every Dask worker, including later ones, and then only jobs.

    Each worker updates its own copy of the mean. If its copy differs, the jobs are submitted
    again together with the mean's values.

    Args:
        client: A `distributed.Client`.
        exit_stack: Resources that `close` releases, such as a local cluster.
    """

    def __init__(self, client: Any, exit_stack: ExitStack | None = None) -> None:
        self.client = client
        self.address = client.scheduler.address
        self.used_workers: set[str] = set()
        self._exit_stack = exit_stack or ExitStack()
        self._contexts: dict[int, _SharedContext] = {}
        self._task_count = self._next_worker_index = 0
        self._is_aborted = False

    @classmethod
    def start(cls, worker_count: int) -> Cluster:
        """Start a local cluster whose `worker_count` workers share this machine's cores."""
        exit_stack, thread_count = ExitStack(), max(1, CPU_COUNT // worker_count)
        return cls(
            exit_stack.enter_context(open_local_client(worker_count, thread_count)), exit_stack
        )

    @classmethod
    def connect(cls, address: str) -> Cluster:
        """Connect to the scheduler at `address`, or raise `ClusterError`."""
        try:
            client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ClusterError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
        cluster = cls(client)
        cluster._exit_stack.callback(lambda: client.close(timeout=cluster._get_close_timeout()))
        return cluster

    def set_mean(self, context: Any, mean: Mean, update: tuple[Any, ...] | None) -> None:
        shared = self._get_shared_context(context)
        shared.mean, shared.mean_message = mean, MeanMessage.from_mean(mean, update)

    def run(self, context: Any, task: Task, jobs: Jobs) -> list[Any]:
        self._is_aborted = False
        try:
            return self._run_jobs(self._get_shared_context(context), task, jobs)
        except (KeyboardInterrupt, *_CONNECTION_ERRORS) as error:
            self._is_aborted = True
            if isinstance(error, KeyboardInterrupt | ClusterError):
                raise
            raise ClusterError(f"The Dask cluster at {self.address} failed: {error}") from error

    def close(self) -> None:
        contexts, self._contexts = self._contexts, {}
        with suppress(*_CONNECTION_ERRORS), self._exit_stack:
            for shared in contexts.values():
                if shared.is_registered and self.client.status == "running":
                    self.client.sync(
                        self.client.scheduler.unregister_worker_plugin,
                        name=shared.plugin_name,
                        callback_timeout=self._get_close_timeout(),
                    )

    def _get_close_timeout(self) -> float:
        return ABORT_TIMEOUT_SECONDS if self._is_aborted else get_dask_timeout()

    def _get_shared_context(self, context: Any) -> _SharedContext:
        if id(context) not in self._contexts:
            self._contexts[id(context)] = _SharedContext(context, f"deap-nets-{uuid.uuid4().hex}")
        return self._contexts[id(context)]

    def _run_jobs(self, shared: _SharedContext, task: Task, jobs: Jobs) -> list[Any]:
        workers = self._wait_for_workers()
        # One Dask task for each worker, because a task costs the scheduler several milliseconds.
        task_count = min(len(workers), len(jobs))
        shared_objects = _get_shared_objects(shared.context, shared.mean)
        requests = [
            (
                dump_with_references((task, jobs[index::task_count], workers), shared_objects),
                workers[(self._next_worker_index + index) % len(workers)],
            )
            for index in range(task_count)
        ]
        if shared.mean is None:  # otherwise reuse the workers whose copy of the mean is current
            self._next_worker_index += task_count
        replies: list[Any] = [None] * task_count
        for include_mean in (False, True):
            if pending := [index for index, reply in enumerate(replies) if reply is None]:
                message = shared.dump_mean_message(include_mean)
                futures = [self._submit(shared, *requests[index], message) for index in pending]
                for index, reply in zip(pending, self._gather(futures), strict=True):
                    replies[index] = reply
        self.used_workers.update(worker for worker, _ in replies)
        return interleave_results([results for _, results in replies])

    def _submit(
        self, shared: _SharedContext, payload: bytes, worker: str, mean_message: bytes | None
    ) -> Any:
        self._task_count += 1
        # Dask advises scattering large arguments, which does not help with ones that are used once.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            if not shared.is_registered:
                plugin = _ContextPlugin(cloudpickle.dumps(shared.context))
                self.client.register_plugin(plugin, name=shared.plugin_name)
                shared.is_registered = True
            return self.client.submit(
                _run_on_worker,
                *(shared.plugin_name, payload, mean_message),
                key=f"{shared.plugin_name}-{self._task_count}",
                workers=[worker],
                allow_other_workers=True,
            )

    def _gather(self, futures: list[Any]) -> list[Any]:
        """Wait for all `futures`, and check once a second that the cluster is still there."""
        for future in futures:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=1)
                if not future.done():
                    self._wait_for_workers()
        return self.client.gather(futures)

    def _wait_for_workers(self) -> list[str]:
        """Return the workers' addresses, or raise `ClusterError` after Dask's timeout."""
        timeout = get_dask_timeout()
        deadline = time.monotonic() + timeout
        while True:
            try:
                workers = self.client.sync(self.client.scheduler.ncores, callback_timeout=timeout)
            # A client that is closing raises AttributeError or RuntimeError.
            except (*_CONNECTION_ERRORS, AttributeError, RuntimeError) as error:
                raise ClusterError(f"Lost the Dask scheduler at {self.address}.") from error
            if workers:
                return sorted(workers)
            if time.monotonic() > deadline:
                raise ClusterError(f"The scheduler has had no workers for {timeout:g} seconds.")
            time.sleep(0.2)


class _ContextPlugin(distributed.WorkerPlugin):
    """Holds a worker's copy of a context and of its mean."""

    def __init__(self, payload: bytes) -> None:
        self.payload = payload

    def setup(self, worker: Any) -> None:
        self.context, self.replica = cloudpickle.loads(self.payload), MeanReplica()
        self.context_lock = threading.Lock()
        del self.payload
        set_malloc_thresholds()  # Dask makes glibc return each large block, which halves our speed

    async def teardown(self, worker: Any) -> None:
        """Close the context. If a task is using it, do so afterwards, without waiting."""
        is_idle = not self.context_lock.locked()
        thread = threading.Thread(target=self._close_context, daemon=True)
        thread.start()
        if is_idle:
            await asyncio.to_thread(thread.join)

    def _close_context(self) -> None:
        with self.context_lock:
            close_context(self.context)


def _get_shared_objects(context: Any, mean: Mean | None) -> dict[str, Any]:
    """Return the objects that both the client and the workers hold, which are sent by name."""
    return {"noise": getattr(context, "noise", None), "mean": mean}


def _run_on_worker(
    plugin_name: str, payload: bytes, mean_message: bytes | None
) -> tuple[str, list[Any]] | None:
    """Return the worker's address and its results, or None if its copy of the mean differs."""
    worker = distributed.get_worker()
    plugin = worker.plugins[plugin_name]
    context, replica = plugin.context, plugin.replica
    with _TASK_LOCK, plugin.context_lock:
        if mean_message and not replica.synchronize(context.noise, pickle.loads(mean_message)):
            return None
        shared_objects = _get_shared_objects(context, replica.mean)
        task, jobs, workers = load_with_references(payload, shared_objects)
        host = worker.address.rpartition(":")[0]
        workers_on_host = max(1, sum(address.rpartition(":")[0] == host for address in workers))
        with limit_torch_threads(max(1, min(worker.state.nthreads, CPU_COUNT // workers_on_host))):
            return worker.address, Executor().run(context, task, jobs)
