"""Milliseconds a generation of `ga` and `es` on a GPU, beside EvoTorch's PGPE on the same GPU."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import peers
from common import create_timer, print_table, time_alternately
from workloads import Workload, standard

import deap_nets as dn

ALGORITHM_OPTIONS = ["ga", "es"]


def workloads() -> dict[str, Workload]:
    known, colour = standard(), (3, 32, 32)
    return known | {
        "mlp, population 1,000": replace(known["mlp"], population=1000),
        "wide mlp": Workload(lambda: dn.build_model("mlp", (784,), 10, [1024] * 2), (784,), 1024),
        "wide cnn": Workload(lambda: dn.build_model("cnn", colour, 10, [64, 128]), colour, 128),
    }


def rows(device: str) -> Iterator[list[Any]]:
    for name, workload in workloads().items():
        workload.device = device
        pgpe = peers.pgpe(
            workload.genes, peers.scorer(workload), workload.population, device=device
        )
        timers = {"pgpe": create_timer(pgpe.step, 0.2)}
        timers |= {
            s: workload.evolve_timer(0.2, algorithm=s, batch_size="all") for s in ALGORITHM_OPTIONS
        }
        theirs, *ours = time_alternately(timers).values()
        yield [name, workload.genes, theirs, *ours, theirs / max(ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    header = ["workload", "genes", "EvoTorch", *ALGORITHM_OPTIONS, "EvoTorch / the slower"]
    print_table(header, rows(parser.parse_args().device))


if __name__ == "__main__":
    main()
