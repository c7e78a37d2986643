"""The choice of where a run evaluates its candidates."""

from typing import Any

from deap import base

from deap_nets.config import Config
from deap_nets.executors.base import Executor
from deap_nets.executors.pool import Pool
from deap_nets.problems.base import Problem
from deap_nets.toolbox.evaluation import unwrap_partial


def open_cluster(config: Config, client: Any) -> Executor | None:
    """Return the Dask cluster that a client or the configuration asks for, if any."""
    if client is None and not (config.scheduler or config.workers):
        return None
    from deap_nets.executors.cluster import Cluster  # needs its extra

    if client is not None:
        return Cluster(client)
    return (
        Cluster.connect(config.scheduler)
        if config.scheduler
        else Cluster.start(config.workers or 1)
    )


def create_executor(
    problem: Problem, config: Config, toolbox: base.Toolbox | None, client: Any
) -> Executor:
    """Return a cluster, a pool of processes, or the executor that works in this process."""
    if cluster := open_cluster(config, client):
        return cluster
    toolbox_executor = toolbox and getattr(unwrap_partial(toolbox.map), "executor", None)
    if hasattr(toolbox_executor, "client") and not config.processes:
        return Executor()  # the toolbox's map keeps using its own cluster
    if isinstance(toolbox_executor, Pool) and toolbox_executor.has_explicit_size:
        return Pool(config.processes or toolbox_executor.processes)
    uses_processes = config.options["algorithm"].uses_processes or problem.uses_processes
    return Pool(config.processes) if uses_processes and config.device == "cpu" else Executor()
