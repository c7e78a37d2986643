"""A process pool that needs neither the Dask extra nor a `__main__` guard."""

import os
import threading
import time
import warnings
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import loky
import psutil
from loky.process_executor import TerminatedWorkerError

from deap_nets.errors import ClusterError, InputError
from deap_nets.executors.base import (
    Executor,
    Jobs,
    Task,
    close_context,
    ignore_stop_signals,
    interleave_results,
)

# By default, workers start once calls of at least MIN_CALL_SECONDS have taken this long in total.
WORKER_STARTUP_THRESHOLD_SECONDS = 0.5
MIN_CALL_SECONDS = 0.01
# The caller sleeps this long so that loky's threads get the GIL and can send the jobs.
DISPATCH_SECONDS = 0.0005
CLOSE_TIMEOUT_SECONDS = 30
_WORKER_ENVIRONMENT = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")},
    # By default loky replaces a worker that has grown by 300 MB, which would lose its context.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e30",
}

_worker_context: Any


class Pool(Executor):
    """Distributes the jobs of one context over the calling process and worker processes.

    Args:
        processes: The number of processes, including the calling one. With None there is one
            for each core; the workers then start only if the jobs are slow, and the calling
            process runs all jobs until they are ready.
    """

    def __init__(self, processes: int | None) -> None:
        self.processes, self.has_explicit_size = processes or loky.cpu_count(), bool(processes)
        self._serial_seconds = 0.0
        self._workers: list[_Worker] = []

    def run(self, context: Any, task: Task, jobs: Jobs) -> list[Any]:
        try:
            if workers := self._get_ready_workers(context, min(self.processes, len(jobs)) - 1):
                return self._run_in_parallel(workers, context, task, jobs)
        except TerminatedWorkerError as error:
            raise ClusterError(
                "A worker process was killed, perhaps for lack of memory. A run with `out` is "
                "saved up to its last generation: resume it, with fewer processes if necessary."
            ) from error
        except KeyboardInterrupt:
            for worker in [worker for worker in self._workers if worker.is_busy]:
                self._workers.remove(worker)
                worker.kill()
            raise
        start_time = time.perf_counter()
        results = super().run(context, task, jobs)
        if (seconds := time.perf_counter() - start_time) > MIN_CALL_SECONDS:
            self._serial_seconds += seconds
        return results

    def close(self) -> None:
        workers, self._workers = self._workers, []
        with ExitStack() as exit_stack:
            for worker in workers:
                exit_stack.callback(worker.kill)
            for worker in workers:
                worker.close_context()

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, ()  # a copy in a worker must not start workers of its own

    def _get_ready_workers(self, context: Any, worker_count: int) -> list[_Worker]:
        """Start up to `worker_count` workers if it is time to, and return those that are ready."""
        should_start = (
            self.has_explicit_size or self._serial_seconds > WORKER_STARTUP_THRESHOLD_SECONDS
        )
        try:
            if should_start and len(self._workers) < worker_count:
                payload = cloudpickle.dumps(context)
                while len(self._workers) < worker_count:
                    self._workers.append(_Worker(payload))
            workers = self._workers[:worker_count]
            ready = [
                worker for worker in workers if self.has_explicit_size or worker.started.done()
            ]
            for worker in ready:
                worker.started.result()
        except TerminatedWorkerError:
            raise
        except Exception as error:  # pickling a user's object can raise any exception
            reason = f"The problem cannot be sent to other processes ({error})"
            if self.has_explicit_size:
                raise InputError(f"{reason}. Use processes=1.") from error
            warnings.warn(f"{reason}, so the run uses one core.", stacklevel=2)
            self.close()
            self.processes, ready = 1, []
        return ready

    def _run_in_parallel(
        self, workers: list[_Worker], context: Any, task: Task, jobs: Jobs
    ) -> list[Any]:
        process_count = len(workers) + 1
        futures = [
            worker.submit(_run_jobs, task, jobs[index::process_count])
            for index, worker in enumerate(workers, 1)
        ]
        time.sleep(DISPATCH_SECONDS)
        local_results = super().run(context, task, jobs[::process_count])
        return interleave_results([local_results, *(future.result() for future in futures)])


class _Worker:
    """One worker process. The future `started` completes when it has loaded the context."""

    def __init__(self, payload: bytes) -> None:
        self._process = loky.ProcessPoolExecutor(1, env=_WORKER_ENVIRONMENT)
        self.started = self.submit(_initialize_worker, payload, os.getpid())

    @property
    def is_busy(self) -> bool:
        return not self._last_future.done()

    def submit(self, function: Task, *arguments: Any) -> Future[Any]:
        self._last_future: Future[Any] = self._process.submit(function, *arguments)
        return self._last_future

    def close_context(self) -> None:
        if not self.started.done() or self.started.exception():
            return
        try:
            self.submit(_close_worker_context).result(CLOSE_TIMEOUT_SECONDS)
        except TerminatedWorkerError:
            pass  # `Pool.run` reports a killed worker
        except Exception as error:  # a failure to clean up must not discard the run's result
            warnings.warn(f"A worker process could not close the problem: {error!r}", stacklevel=2)

    def kill(self) -> None:
        self._process.shutdown(kill_workers=True)


def _initialize_worker(payload: bytes, parent_pid: int) -> None:
    global _worker_context
    ignore_stop_signals()
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    _worker_context = cloudpickle.loads(payload)


def _exit_with_parent(parent_pid: int) -> None:
    """End this process when its parent has ended, so that a killed run leaves no orphan."""
    # On Windows, `os.getppid` keeps returning the id of a parent that has died.
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent_pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)


def _run_jobs(task: Task, jobs: Jobs) -> list[Any]:
    return Executor().run(_worker_context, task, jobs)


def _close_worker_context() -> None:
    close_context(_worker_context)
