"""Runs the jobs of a study: sequentially, in a process pool, or on Dask workers."""

import json
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import batched
from math import inf
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import loky
import psutil

from deap_nets.comparison.methods import Method
from deap_nets.executors.pool import Pool
from deap_nets.runs.directory import CONFIG, METRICS, RunDirectory
from deap_nets.runs.result import Result
from deap_nets.system.devices import limit_torch_threads
from deap_nets.system.files import write_atomically
from deap_nets.system.limits import get_free_memory

# A process needs a few seconds to import torch, so a pool starts only for more work than this.
MIN_PARALLEL_SECONDS = 8.0
# Under a longer time limit, the time for importing an algorithm's code is negligible.
MAX_WARM_UP_TIME_LIMIT = 60
FileContents = dict[str, bytes]


class Job(NamedTuple):
    """One run: its method's name, its seed and its run directory."""

    method: str
    seed: int
    path: Path | None


class Outcome(NamedTuple):
    """A finished run, with the text and the category of each warning that it issued."""

    job: Job
    result: Result
    warnings: list[tuple[str, type[Warning]]]


@dataclass(eq=False)
class StudyContext:
    """What all runs of a study share. An executor sends it to each worker once."""

    data: Any
    methods: dict[str, Method]
    # Rounding depends on the number of torch threads, so it is the same in every process.
    thread_count: int
    # Further keyword arguments of `evolve` and `resume`.
    run_options: dict[str, Any] = field(default_factory=dict)

    def run(self, job: Job) -> Outcome:
        """Make a run in this process."""
        method = self.methods[job.method]
        with limit_torch_threads(self.thread_count), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", "The option processes has no effect")
            result = method.run(self.data, job.seed, job.path, **self.run_options)
        return Outcome(job, result, [(str(item.message), item.category) for item in caught])

    def configure_parallel_runs(self) -> None:
        """Limit each run to its share of the cores, and hide its progress bar."""
        self.run_options |= {"processes": self.thread_count, "progress": False}


def run_sequentially(context: StudyContext, jobs: Sequence[Job]) -> Iterator[Outcome]:
    """Make one run at a time, after a warm-up for each method that has a short time limit."""
    for name in dict.fromkeys(job.method for job in jobs):
        method = context.methods[name]
        if method.options.get("time_limit", inf) < MAX_WARM_UP_TIME_LIMIT:
            replace(context, methods={name: method.shorten(1)}).run(Job(name, 0, None))
    yield from map(context.run, jobs)


def run_in_pool(
    context: StudyContext, jobs: Sequence[Job], processes: int | None
) -> Iterator[Outcome]:
    """Make the runs in `processes` processes. With None, use every core if the runs are slow."""
    pending, durations = list(jobs), list[float]()
    while pending and processes is None:
        start_time = time.perf_counter()
        yield (outcome := context.run(pending.pop(0)))
        # The first run's wall time would include imports and the training of a backbone.
        durations.append(
            time.perf_counter() - start_time if durations else outcome.result.metrics["seconds"]
        )
        if median(durations) * len(pending) > MIN_PARALLEL_SECONDS:
            max_processes = get_free_memory() // psutil.Process().memory_info().rss
            processes = max(1, min(loky.cpu_count() // context.thread_count, max_processes))
    if (processes := min(processes or 1, len(pending))) > 1:
        context.configure_parallel_runs()
        with closing(Pool(processes)) as pool:
            if _try_to_send(context, pool, processes):
                for batch in _batch_jobs(pending, processes):
                    yield from pool.run(context, StudyContext.run, [(job,) for job in batch])
                return
    yield from map(context.run, pending)


def run_on_cluster(context: StudyContext, jobs: Sequence[Job], cluster: Any) -> Iterator[Outcome]:
    """Give each Dask worker whole runs. Files are sent along, so workers need no shared disk."""
    context.configure_parallel_runs()
    for batch in _batch_jobs(jobs, max(1, len(cluster.client.ncores()))):
        arguments = [(job, _read_run_files(job.path)) for job in batch]
        for outcome, files in cluster.run(context, _run_on_worker, arguments):
            _write_run_files(outcome.job.path, files)
            yield outcome


def _batch_jobs(jobs: Sequence[Job], size: int) -> Iterator[tuple[Job, ...]]:
    """Batch the jobs by method, because the runs of one method take about equally long."""
    return batched(sorted(jobs, key=lambda job: job.method), size, strict=False)


def _try_to_send(context: StudyContext, pool: Pool, processes: int) -> bool:
    try:
        pool.run(context, bool, [()] * processes)
    except Exception as error:  # pickling a user's object can raise any exception
        reason = error.__cause__ or error
        warnings.warn(
            f"The runs are made sequentially, because they cannot be pickled: {reason}",
            stacklevel=2,
        )
        return False
    return True


def _run_on_worker(
    context: StudyContext, job: Job, files: FileContents
) -> tuple[Outcome, FileContents]:
    with TemporaryDirectory() as temporary_directory:
        path = job.path and Path(temporary_directory, "run")
        _write_run_files(path, files)
        outcome = context.run(job._replace(path=path))
        outcome.result.folder = job.path
        return outcome._replace(job=job), _read_run_files(path)


def _read_run_files(path: Path | None) -> FileContents:
    files = path.glob("[!.]*") if path and (path / CONFIG).exists() else ()
    return {file.name: file.read_bytes() for file in files if file.is_file()}


def _write_run_files(path: Path | None, files: FileContents) -> None:
    """Write a run directory in an order that leaves it consistent if the process is killed."""
    if path and files:
        with (directory := RunDirectory(path)).lock(is_new=False):
            directory.remove(METRICS)
            with directory.start_run(json.loads(files[CONFIG])):
                for name in files.keys() - {CONFIG, METRICS}:
                    write_atomically(path / name, files[name])
            if METRICS in files:
                write_atomically(path / METRICS, files[METRICS])
