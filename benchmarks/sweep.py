"""Shapes and algorithms that nothing was tuned to, beside the peers and the arithmetic floor."""

import argparse
import random
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import peers
import torch
from common import create_timer, print_table, time_alternately
from deap import algorithms, tools
from torch import nn
from workloads import BOUNDS, OPERATORS, STEADY_STATE, Workload, standard

import deap_nets as dn
from deap_nets.genomes.individual import clone

ROUND_LENGTH = 25
TWO_OBJECTIVES = ["loss", "sum-of-squares"]


class Residual(nn.Module):
    """A skip connection. With a gate it is no chain of layers, and takes the general path."""

    def __init__(self, gated: bool = False) -> None:
        super().__init__()
        self.gated = gated
        self.first, self.inner, self.last = nn.Linear(60, 48), nn.Linear(48, 48), nn.Linear(48, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x).relu()
        return self.last(x * self.inner(x).sigmoid() if self.gated else x + self.inner(x).relu())


def create_mlp_workload(
    *widths: int, activation: type[nn.Module] = nn.ReLU, **sizes: int
) -> Workload:
    def build() -> nn.Module:
        layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
        return nn.Sequential(*layers[:-1])

    return Workload(build, widths[:1], classes=widths[-1], **sizes)


def create_workloads() -> dict[str, Workload]:
    colour = (3, 32, 32)
    return {
        "100 genes, population 4": create_mlp_workload(19, 5, rows=100, population=4),
        "100 genes": create_mlp_workload(19, 5, rows=100),
        "100 genes, population 2,000": create_mlp_workload(19, 5, rows=100, population=2000),
        "100 genes, 500,000 rows": create_mlp_workload(19, 5, rows=500_000),
        "linear, population 4": create_mlp_workload(784, 10, rows=256, population=4),
        "linear, population 2,000": create_mlp_workload(784, 10, rows=256, population=2000),
        "2 classes, 50,000 rows": create_mlp_workload(300, 2, rows=50_000),
        "100 classes": create_mlp_workload(128, 100, rows=2000),
        "5 tanh layers": create_mlp_workload(40, 32, 32, 32, 32, 4, activation=nn.Tanh, rows=1000),
        "3 wide GELU layers": create_mlp_workload(
            200, 256, 256, 10, activation=nn.GELU, rows=512, population=50
        ),
        "1,000,000 genes": create_mlp_workload(1000, 990, 10, rows=128, population=20),
        "colour cnn": Workload(
            lambda: dn.build_model("cnn", colour, 10, [16, 32]), colour, 100, 30
        ),
        "residual": Workload(Residual, (60,), 500),
        "gated": Workload(lambda: Residual(gated=True), (60,), 500),
    }


def measure_shapes() -> Iterator[list[Any]]:
    for name, workload in create_workloads().items():
        score = peers.scorer(workload)
        # Beyond these sizes the other two are far behind, and would take many minutes.
        fits = {
            "EvoTorch": True,
            "EvoX": workload.population <= 100,
            "pymoo": workload.genes < 1000,
        }
        peer_names = [peer for peer in fits if fits[peer]]
        timers = {
            peer: create_timer(peers.PEERS[peer](workload, score), 0.2) for peer in peer_names
        }
        timers["evolve"] = workload.evolve_timer(0.3, **STEADY_STATE)
        timers["toolbox"] = workload.toolbox_timer()
        times = time_alternately(timers)
        fastest = min(peer_names, key=times.__getitem__)
        ours = [times["evolve"], times["toolbox"], workload.floor()]
        yield [name, workload.genes, fastest, times[fastest], *ours, times[fastest] / ours[0]]


def measure_loop_overhead(size: int = 2000) -> float:
    """Return the microseconds a child that DEAP's loop takes with operators that do nothing."""
    steps = SimpleNamespace(
        clone=clone,
        mate=lambda *pair: pair,
        evaluate=lambda _child: (random.random(),),
        map=map,
        select=tools.selBest,
    )
    population = [dn.Individual([0.0]) for _ in range(size)]
    loop = partial(algorithms.eaMuPlusLambda, population, steps, size, size, 1, 0, 1, verbose=False)
    return time_alternately({"loop": create_timer(loop)})["loop"] * 1e3 / size


def measure_algorithms(workload: Workload) -> Iterator[list[Any]]:
    score = peers.scorer(workload)

    def compute_objectives(genomes: torch.Tensor) -> torch.Tensor:
        return torch.stack([score(genomes), genomes.square().sum(dim=1)], dim=1)

    peer_steps = {
        "EvoTorch's GA": peers.evotorch(workload, score),
        "EvoTorch's PGPE": peers.pgpe(workload.genes, score, workload.population).step,
        "EvoTorch's GA with Adam loops": peers.evotorch(workload, peers.refining(workload, score)),
        "EvoX's PSO": peers.evox_pso(workload, score),
        "EvoX's NSGA-II": peers.evox_workflow(workload, compute_objectives, 2, compiled=False).step,
        "plain torch": peers.plain_adam(workload, score),
    }
    textbook, pgpe, refining, pso, nsga2, adam = peer_steps
    bounded = {"bounds": BOUNDS}
    quarters = {"population": workload.population // 4, "meet_every": ROUND_LENGTH, "processes": 1}
    algorithm_options = {
        "ga": (pgpe, {"algorithm": "ga"}),
        "ga with bounds": (pgpe, {"algorithm": "ga", **bounded}),
        "es": (pgpe, {"algorithm": "es"}),
        "pso": (pso, {"algorithm": "pso", **bounded}),
        "generational, roulette": (
            textbook,
            {**OPERATORS, "algorithm": "generational", "parents": "roulette"},
        ),
        "uniform, gaussian": (textbook, {"crossover": "uniform", "mutation": "gaussian"}),
        "binary": (textbook, {"encoding": "binary", **bounded}),
        "gray": (textbook, {"encoding": "gray", **bounded}),
        "islands": (textbook, {**OPERATORS, "algorithm": "islands", **quarters}),
        "nsga2": (nsga2, {**OPERATORS, "algorithm": "nsga2", "objectives": TWO_OBJECTIVES}),
        "memetic": (refining, {**OPERATORS, "algorithm": "memetic"}),
        "adam": (adam, {"algorithm": "adam"}),
    }
    timers = {
        name: workload.evolve_timer(0.2, **options)
        for name, (_, options) in algorithm_options.items()
    }
    times = time_alternately(
        timers | {name: create_timer(step, 0.2) for name, step in peer_steps.items()}
    )
    times["islands"] /= ROUND_LENGTH
    for name, (peer, _) in algorithm_options.items():
        yield [name, peer, times[peer], times[name], times[peer] / times[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["shapes", "algorithms"])
    only = parser.parse_args().only
    if only != "algorithms":
        header = ["shape", "genes", "fastest peer", "its ms", "evolve", "toolbox", "floor", "ratio"]
        print_table(header, measure_shapes())
        print(f"\nDEAP's loop and selBest alone: {measure_loop_overhead():.1f} µs a child")
    if only != "shapes":
        for name, workload in (
            ("linear", standard()["linear"]),
            ("100 genes", create_workloads()["100 genes"]),
        ):
            print_table(
                [f"algorithm on {name}", "peer", "its ms", "evolve", "ratio"],
                measure_algorithms(workload),
            )


if __name__ == "__main__":
    main()
