"""NSGA-II beside pymoo and EvoX: time a generation, and hypervolume at equal evaluations.

The problem is a 784 -> 10 layer on 256 MNIST rows: accuracy against the sum of squared weights.
"""

import argparse
from statistics import median
from typing import Any

import moocore
import peers
import torch
import workloads
from common import create_timer, print_table, time_alternately
from torch import Tensor

import deap_nets as dn

OPTIONS = {**workloads.OPERATORS, "algorithm": "nsga2", "crossover_probability": 1.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    workload, mnist = workloads.standard()["linear"], dn.load_data("mnist")
    train, validation = ((x[:256].flatten(1), y[:256]) for x, y in (mnist.train, mnist.validation))
    workload.data = dn.Dataset(train=train, validation=validation)
    accuracy = peers.scorer(workload, lambda outputs, y: (outputs.argmax(1) == y).float().mean())

    def compute_costs(genomes: Tensor) -> Tensor:
        return torch.stack([-accuracy(genomes), genomes.square().sum(dim=1)], dim=1)

    def run_evolve(seed: int, **options: Any) -> Any:
        settings = {"generations": arguments.generations, "seed": seed, **OPTIONS, **options}
        front = dn.evolve(workload.model, workload.data, progress=False, **settings).front
        return [[-value for value in member.fitness.wvalues] for member in front]

    def run_pymoo(seed: int) -> Any:
        algorithm = peers.pymoo_algorithm(workload, compute_costs, 2, seed)
        for _ in range(arguments.generations):
            algorithm.next()
        return algorithm.pop.get("F")

    def run_evox(seed: int) -> Any:
        torch.manual_seed(seed)
        workflow = peers.evox_workflow(workload, compute_costs, 2, compiled=False)
        for _ in range(arguments.generations):
            workflow.step()
        return workflow.algorithm.fit.double().numpy()

    times = time_alternately(
        {
            "pymoo": create_timer(peers.pymoo_algorithm(workload, compute_costs, 2).next),
            "EvoX": create_timer(
                peers.evox_workflow(workload, compute_costs, 2, compiled=False).step
            ),
            "EvoX compiled": create_timer(
                peers.evox_workflow(workload, compute_costs, 2, compiled=True).step
            ),
            "evolve": workload.evolve_timer(**OPTIONS),
        }
    )
    ratio = min(list(times.values())[:-1]) / times["evolve"]
    print_table([*(f"{name}, ms" for name in times), "ratio"], [[*times.values(), ratio]])

    # An accuracy of zero, and 1.1 times the expected sum of squares of uniform genes.
    reference_point = [0.0, 1.1 * workload.genes / 3]
    methods = {
        "pymoo": run_pymoo,
        "EvoX": run_evox,
        "evolve, uniform start": run_evolve,
        "evolve, default start": lambda seed: run_evolve(seed, init="fresh"),
    }
    rows = []
    for name, run in methods.items():
        volumes = [
            float(moocore.hypervolume(run(seed), ref=reference_point))
            for seed in range(arguments.seeds)
        ]
        rows.append([name, median(volumes), min(volumes), max(volumes)])
    print_table(["hypervolume", "median", "lowest", "highest"], rows)


if __name__ == "__main__":
    main()
