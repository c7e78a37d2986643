"""What a second single-thread Dask worker gains, and what a generation costs in traffic."""

import time
from typing import Any

import psutil
import workloads
from common import print_table, time_alternately
from torch import nn

import deap_nets as dn
from deap_nets.executors.dask_setup import open_local_client
from deap_nets.system.devices import limit_torch_threads

MEMETIC = {**workloads.OPERATORS, "algorithm": "memetic", "population": 50, "passes": 1}
ISLANDS = {"preset": "blog", "population": 4, "meet_every": 3000}


def measure_bytes_per_generation(
    workload: workloads.Workload, client: Any, options: dict[str, Any]
) -> float:
    """Return the bytes that one generation sends, over all hops."""
    counts: list[int] = []

    def record_bytes(_state: Any) -> None:
        counts.append(psutil.net_io_counters().bytes_sent)

    settings = {**options, "generations": 3, "client": client, "callback": record_bytes}
    dn.evolve(workload.model, workload.data, progress=False, **settings)
    return (counts[-1] - counts[0]) / 2


def measure_startup_seconds(workload: workloads.Workload, **options: int) -> float:
    """Return the seconds of a run whose islands do one generation each."""
    started = time.perf_counter()
    dn.evolve(workload.model, workload.data, preset="blog", generations=1, meet_every=1, **options)
    return time.perf_counter() - started


def main() -> None:
    standard = workloads.standard()
    mnist_sized = workloads.Workload(lambda: nn.Linear(784, 10), (784,), 4096)
    cases = {
        "head": (standard["head"], workloads.STEADY_STATE),
        "memetic": (standard["head"], MEMETIC),
        "islands": (mnist_sized, ISLANDS),
        "linear": (standard["linear"], workloads.STEADY_STATE),
    }
    rows = []
    with (
        open_local_client(1, thread_count=1) as one,
        open_local_client(2, thread_count=1) as two,
        limit_torch_threads(1),
    ):
        for name, (workload, options) in cases.items():
            serial = {"processes": 1} if name == "islands" else {}
            placements = {"local": serial, "one": {"client": one}, "two": {"client": two}}
            times = time_alternately(
                {
                    name: workload.evolve_timer(1, **options, **placement)
                    for name, placement in placements.items()
                }
            )
            megabytes = measure_bytes_per_generation(workload, two, options) / 1e6
            overhead = times["one"] - times["local"]
            rows.append([name, *times.values(), times["one"] / times["two"], overhead, megabytes])
    header = ["no cluster, ms", "1 worker, ms", "2 workers, ms", "gain", "overhead, ms", "MB"]
    print_table(["one thread each", *header], rows)
    seconds = [
        measure_startup_seconds(mnist_sized, **{option: 2}) for option in ("processes", "workers")
    ]
    print_table(["start and stop a pool of 2, s", "a Dask cluster of 2, s"], [seconds])


if __name__ == "__main__":
    main()
