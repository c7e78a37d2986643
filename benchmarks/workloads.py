"""The problems that speed is measured on, and timers for our own interfaces."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from common import Timer, create_timer
from deap import algorithms, tools
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import deap_nets as dn
from deap_nets.system.products import matmul_transposed

ETA, MUTATION_PROBABILITY, BOUNDS = 20, 0.01, (-1.0, 1.0)
OPERATORS: dict[str, Any] = {
    "crossover": "sbx",
    "crossover_eta": ETA,
    "mutation": "polynomial",
    "mutation_eta": ETA,
    "mutation_probability": MUTATION_PROBABILITY,
    "bounds": BOUNDS,
    "init": "uniform",
}
STEADY_STATE = {**OPERATORS, "algorithm": "steady-state", "crossover_probability": 1.0}


@dataclass
class Workload:
    """A model, and seeded random rows for it. Speed does not depend on what the rows hold."""

    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    rows: int
    population: int = 100
    classes: int = 10
    device: str = "cpu"

    @cached_property
    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()

    @cached_property
    def genes(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @cached_property
    def data(self) -> dn.Dataset:
        """The training rows, and a quarter as many for validation."""
        generator = torch.Generator().manual_seed(0)
        train, validation = (
            (
                torch.randn(rows, *self.shape, generator=generator),
                torch.arange(rows) % self.classes,
            )
            for rows in (self.rows, self.rows // 4)
        )
        return dn.Dataset(train=train, validation=validation)

    def floor(self) -> float:
        """Return the milliseconds that the multiply-adds take at the best product rate here."""
        with FlopCounterMode(display=False) as counter:
            self.model(torch.zeros(1, *self.shape))
        square = torch.randn(1024, 1024, device=self.device)
        product = create_timer(lambda: matmul_transposed(square, square)[0, 0].item(), 0.05)
        rate = 2 * 1024**3 / min(product() for _ in range(3))
        return 1e3 * counter.get_total_flops() * self.rows * self.population / rate

    def evolve_timer(self, seconds: float = 0.4, **options: Any) -> Timer:
        """Time generations of `evolve`, logging and validation included, by its own logbook."""
        sized = {} if options.get("algorithm") == "adam" else {"population": self.population}

        def run(generations: int) -> float:
            result = dn.evolve(
                self.model,
                self.data,
                generations=generations,
                progress=False,
                **{"device": self.device, **sized, **options},
            )
            times = result.logbook.select("seconds")
            return (times[-1] - times[1]) / (generations - 1)

        generations = 1 + max(1, round(seconds / run(2)))
        return lambda: run(generations)

    def toolbox_timer(self) -> Timer:
        """Time the steady-state GA as a user writes it: a toolbox under DEAP's loop."""
        random.seed(0)
        toolbox = dn.make_toolbox(self.model, self.data, device=self.device, **OPERATORS)
        mate, size = toolbox.mate, self.population

        def cross_then_mutate(first: Any, second: Any) -> tuple[Any, Any]:
            first, second = mate(first, second)
            return toolbox.mutate(first)[0], second

        toolbox.register("mate", cross_then_mutate)
        toolbox.register("select", tools.selBest)
        population = toolbox.population(n=size)
        loop = algorithms.eaMuPlusLambda
        return create_timer(
            lambda: loop(population, toolbox, size, size, 1.0, 0.0, 1, verbose=False)
        )


def standard() -> dict[str, Workload]:
    """Return the four workloads that the headline figures use."""
    image = (1, 28, 28)
    return {
        "linear": Workload(lambda: nn.Linear(784, 10), (784,), 256),
        "head": Workload(lambda: nn.Linear(1024, 10), (1024,), 40_000),
        "mlp": Workload(lambda: dn.build_model("mlp", (784,), 10, [64]), (784,), 256),
        "cnn": Workload(lambda: dn.build_model("cnn", image, 10, [8, 16]), image, 256),
    }
