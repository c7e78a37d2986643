"""Milliseconds a generation on the four workloads, beside the peers, in one run."""

import argparse
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import peers
import workloads
from common import create_timer, print_table, time_alternately


def main() -> None:
    known = workloads.standard()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=known, default=list(known))
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS))
    parser.add_argument("--population", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="a GPU suits EvoTorch and EvoX only")
    arguments = parser.parse_args()
    ratios = []

    def rows() -> Iterator[list[Any]]:
        for name in arguments.workloads:
            workload = known.pop(name)
            workload.population, workload.device = arguments.population, arguments.device
            score = peers.scorer(workload)
            timers = {
                peer: create_timer(peers.PEERS[peer](workload, score)) for peer in arguments.peers
            }
            timers["evolve"] = workload.evolve_timer(**workloads.STEADY_STATE)
            timers["toolbox"] = workload.toolbox_timer()
            times, floor = time_alternately(timers), workload.floor()
            fastest = min((times[peer] for peer in arguments.peers), default=times["evolve"])
            ratios.append(fastest / times["evolve"])
            yield [name, *times.values(), floor, ratios[-1], times["evolve"] / floor]

    ours = ["evolve", "toolbox", "floor", "fastest peer / evolve", "evolve / floor"]
    print_table(["workload", *arguments.peers, *ours], rows())
    print(f"\nGeometric mean against the fastest peer: {geometric_mean(ratios):.1f}")


if __name__ == "__main__":
    main()
