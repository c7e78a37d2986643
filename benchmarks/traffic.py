"""The bytes that a generation of `ga` or `es` moves on a Dask cluster of two workers."""

from itertools import pairwise
from statistics import median
from typing import Any

import psutil
import torch
from common import print_table

import deap_nets as dn
from deap_nets.executors.dask_setup import open_local_client

MODELS = {"51 thousand": [64], "1.9 million": [1024, 1024]}


def measure_kilobytes(client: Any, data: dn.Dataset, **options: Any) -> float:
    """Return the median over generations. It counts all that this machine sends meanwhile."""
    counts: list[int] = []

    def record_bytes(_state: Any) -> None:
        counts.append(psutil.net_io_counters().bytes_sent)

    dn.evolve(
        "mlp", data, client=client, callback=record_bytes, generations=6, progress=False, **options
    )
    return median(after - before for before, after in pairwise(counts)) / 1e3


def main() -> None:
    data = dn.load_data((torch.rand(2000, 784), torch.randint(10, (2000,))))
    with open_local_client(2, thread_count=1) as client:
        rows = [
            [size]
            + [
                measure_kilobytes(client, data, hidden=hidden, algorithm=name, batch_size=64)
                for name in ("ga", "es")
            ]
            for size, hidden in MODELS.items()
        ]
    print_table(["weights", "ga, kB", "es, kB"], rows)


if __name__ == "__main__":
    main()
