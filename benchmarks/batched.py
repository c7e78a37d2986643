"""A vectorized `BlackBox` beside a hand-written ES and EvoTorch's PGPE, on batched simulators.

Each peer gets the best of its trials, and then `--seconds` for each seed. Ours has default
settings, and that time or half of it, from the call to its return. Every policy is scored on
the same 512 fresh episodes. Can be stopped and continued.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import peers
import torch
from batched_simulators import TASKS, Task
from common import load_or_compute, print_table
from torch import Tensor, nn

import deap_nets as dn

TRIAL_SEED, TEST_SEED, POPULATION = 100, 12345, 256
# Noise and learning rate.
HAND_WRITTEN_TRIALS = list(product((0.15, 0.3), (0.1, 0.2)))
EVOTORCH_TRIALS = list(product((0.15, 0.3), (0.05, 0.15)))


def evaluate_matrix(task: Task, genomes: Tensor, seed: int) -> Tensor:
    """Return one episode's return for each row, as batched code that a user would write."""
    inputs, hidden, outputs = task.layer_sizes
    w1, b1, w2, b2 = genomes.split([hidden * inputs, hidden, outputs * hidden, outputs], dim=1)
    w1, w2 = (
        w1.reshape(-1, hidden, inputs).mT.contiguous(),
        w2.reshape(-1, outputs, hidden).mT.contiguous(),
    )
    b1, b2 = b1[:, None].contiguous(), b2[:, None].contiguous()

    def policy(x: Tensor) -> Tensor:
        return torch.baddbmm(b2, torch.baddbmm(b1, x[:, None], w1).tanh(), w2).tanh()[:, 0]

    return task.rollout(policy, len(genomes), torch.Generator().manual_seed(seed))


def draw_genome(task: Task, seed: int) -> Tensor:
    torch.manual_seed(seed)
    return nn.utils.parameters_to_vector(task.build_model().parameters()).detach()


def run_hand_written(
    task: Task, seed: int, seconds: float, sigma: float, rate: float, population: int = POPULATION
) -> tuple[Tensor, int]:
    """Antithetic noise that decays to a tenth, centred ranks, and Adam with a decaying rate."""
    mean = draw_genome(task, seed)
    adam, started, generation = torch.optim.Adam([mean], maximize=True), time.perf_counter(), 0
    while (spent := (time.perf_counter() - started) / seconds) < 1:
        noise = torch.randn(population // 2, len(mean))
        noise, generation = torch.cat([noise, -noise]), generation + 1
        returns = evaluate_matrix(
            task, mean + sigma * (1 - 0.9 * spent) * noise, 1000 * seed + generation
        )
        mean.grad = (returns.argsort().argsort() / (population - 1) - 0.5) @ noise
        adam.param_groups[0]["lr"] = rate * (1 - spent)
        adam.step()
    return mean, generation * population


def run_evotorch(
    task: Task, seed: int, seconds: float, sigma: float, rate: float, population: int = POPULATION
) -> tuple[Tensor, int]:
    mean, seeds = draw_genome(task, seed), iter(range(1000 * seed, 10**9))
    pgpe = peers.pgpe(
        len(mean),
        lambda genomes: -evaluate_matrix(task, genomes.as_subclass(Tensor), next(seeds)),
        population,
        rate,
        sigma,
    )
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        pgpe.step()
    return pgpe.status["center"].clone(), pgpe.step_count * population


def run_ours(task: Task, seed: int, seconds: float, **options: Any) -> tuple[Tensor, int]:
    def compute_returns(model: nn.Module, candidate_count: int, seed: int) -> Tensor:
        return task.rollout(model, candidate_count, torch.Generator().manual_seed(seed))

    box = dn.BlackBox(compute_returns, vectorized=True)
    result = dn.evolve(
        task.build_model(), box, seed=seed, time_limit=seconds, progress=False, **options
    )
    genes = nn.utils.parameters_to_vector(result.model.parameters()).detach()
    return genes, result.metrics["generations"] * result.settings["population"]


@torch.no_grad()
def measure(
    run: Callable[..., tuple[Tensor, int]], task: Task, seed: int, *arguments: Any
) -> dict[str, float]:
    """Return the policy's mean return, the seconds of the call, and its training steps a second."""
    started = time.perf_counter()
    genes, episode_count = run(task, seed, *arguments)
    seconds = time.perf_counter() - started
    scoring_seed = TEST_SEED + (seed == TRIAL_SEED)  # trials never see the test episodes
    mean_return = evaluate_matrix(task, genes.expand(512, -1), scoring_seed).mean().item()
    return {
        "return": mean_return,
        "seconds": seconds,
        "speed": episode_count * task.step_count / seconds,
    }


def format_returns(runs: list[dict[str, float]]) -> str:
    returns = [run["return"] for run in runs]
    return f"{median(returns):.0f} ({min(returns):.0f} to {max(returns):.0f})"


def compare_returns(name: str, seconds: float) -> list[Any]:
    task, cells = TASKS[name], []
    for run, trials in ((run_hand_written, HAND_WRITTEN_TRIALS), (run_evotorch, EVOTORCH_TRIALS)):

        def measure_peer(
            seed: int, setting: tuple[float, float], run: Any = run
        ) -> dict[str, float]:
            key = f"batched/{name}/{seconds}/{run.__name__}-{seed}-{setting}"
            return load_or_compute(key, partial(measure, run, task, seed, seconds, *setting))

        best = max(trials, key=lambda setting: measure_peer(TRIAL_SEED, setting)["return"])
        cells.append(format_returns([measure_peer(seed, best) for seed in range(3)]))
    for label, limit in (("ours", seconds / 2), ("ours-in-full", seconds)):
        runs = [
            load_or_compute(
                f"batched/{name}/{seconds}/{label}-{seed}",
                partial(measure, run_ours, task, seed, limit),
            )
            for seed in range(3)
        ]
        cells += [format_returns(runs), median(run["seconds"] for run in runs)]
    return [name, *cells]


def compare_speeds(population: int, seconds: float) -> list[Any]:
    task = TASKS["swing-up"]
    runs = [partial(run, sigma=0.3, rate=0.1) for run in (run_hand_written, run_evotorch)] + [
        run_ours
    ]
    *theirs, ours = (
        measure(partial(run, population=population), task, 0, seconds)["speed"] for run in runs
    )
    return [population, *theirs, ours, ours / max(theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", choices=["returns", "speed"], default=["returns", "speed"]
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seconds", type=float, default=6.0)
    arguments = parser.parse_args()
    for run in (partial(run_hand_written, sigma=0.1, rate=0.1), run_ours):  # loads what they need
        measure(run, TASKS["drone"], 0, 0.1)
    if "returns" in arguments.parts:
        header = ["task", "hand-written", "EvoTorch", "ours, half", "seconds", "ours", "seconds"]
        print_table(header, (compare_returns(name, arguments.seconds) for name in arguments.tasks))
    if "speed" in arguments.parts:
        header = ["population", "hand-written", "EvoTorch", "ours", "ours / the faster"]
        print_table(header, (compare_speeds(size, arguments.seconds) for size in (256, 4096)))


if __name__ == "__main__":
    main()
