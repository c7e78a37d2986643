"""Dask, set up to share a process with DEAP. Importing this module needs the `dask` extra."""

import logging
import os
import random
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deap_nets.errors import build_missing_extra_error
from deap_nets.executors.base import ignore_stop_signals

try:
    import dask
    import distributed
    from dask.system import CPU_COUNT
    from dask.utils import parse_timedelta
except ImportError as error:
    raise build_missing_extra_error("dask", "Running on workers") from error

__all__ = ["CPU_COUNT", "distributed", "get_dask_timeout", "open_local_client"]


def get_dask_timeout() -> float:
    """Return Dask's configured connection timeout in seconds, which is 30 by default."""
    return parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))


@contextmanager
def open_local_client(worker_count: int, thread_count: int) -> Iterator[Any]:
    """Run a cluster on this machine on loopback, without a dashboard, and yield its client."""
    with (
        _preserve_environment(),  # Dask sets OMP_NUM_THREADS=1 in its caller's environment
        distributed.LocalCluster(
            n_workers=worker_count,
            threads_per_worker=thread_count,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.run(ignore_stop_signals)
        yield client


@contextmanager
def _preserve_environment() -> Iterator[None]:
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _isolate_dask_random() -> None:
    """Give Dask's modules a private generator, because DEAP depends on the global one.

    Dask's threads draw numbers for heartbeats and peer selection, at times that vary by run.
    """
    private: Any = types.ModuleType("random")
    vars(private).update(vars(random))
    generator = random.Random()
    vars(private).update(
        {name: getattr(generator, name) for name in random.__all__ if hasattr(generator, name)}
    )
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("dask", "distributed", "tornado"):
            for key, value in list(vars(module).items()):
                if value is random or value is random.randint:
                    setattr(module, key, private if value is random else private.randint)


_isolate_dask_random()
