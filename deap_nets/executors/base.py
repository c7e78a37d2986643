"""The executor interface, and the executor that runs tasks in the calling process."""

import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `deap-nets --help` imports this module, and must not wait for torch
    import numpy as np
    from torch import Tensor

Task = Callable[..., Any]
Jobs = Sequence[tuple[Any, ...]]
type Mean = Tensor | np.ndarray


class Executor:
    """Runs tasks in the calling process. Subclasses run them in worker processes."""

    def run(self, context: Any, task: Task, jobs: Jobs) -> list[Any]:
        """Call `task(context, *job)` for each job.

        Args:
            context: Any picklable object, such as a problem. Each worker receives one copy,
                so later changes to it do not reach the workers.
            task: The function to call.
            jobs: The remaining arguments of each call.

        Returns:
            The return values, in the order of `jobs`.
        """
        return [task(context, *job) for job in jobs]

    def set_mean(self, context: Any, mean: Mean, update: tuple[Any, ...] | None) -> None:
        """Declare the distribution's mean that the next jobs refer to. Only a cluster uses it.

        Args:
            context: The context of those jobs.
            mean: The new mean, which must not be modified in place afterwards.
            update: The arguments with which `context.noise.move_mean(previous_mean, *update)`
                returns `mean`, or None if there are none.
        """

    def close(self) -> None:
        """Release the workers, each of which calls `close()` on its context if it has one."""


def close_context(context: Any) -> None:
    """Call `context.close()` if there is such a method."""
    if close := getattr(context, "close", None):
        close()


def interleave_results(results_by_worker: Sequence[Sequence[Any]]) -> list[Any]:
    """Restore the order of jobs that were distributed as `jobs[index::worker_count]`."""
    worker_count, job_count = len(results_by_worker), sum(map(len, results_by_worker))
    return [
        results_by_worker[index % worker_count][index // worker_count] for index in range(job_count)
    ]


def ignore_stop_signals() -> None:
    """Ignore SIGINT and SIGTERM in a worker, so that its parent can write a checkpoint first."""
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
