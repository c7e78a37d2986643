"""`map-elites` against plain pyribs loops. Each finished run is saved, and is not repeated.

    python benchmarks/quality_diversity.py emitters        two tasks, by evaluations
    python benchmarks/quality_diversity.py lander-ours     45,000 episodes on one core
    python benchmarks/quality_diversity.py lander-pyribs   the same in a plain loop
    python benchmarks/quality_diversity.py lander          both, and the comparison

The lander needs Box2D. An optional second argument is its number of episodes.
"""

import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from common import load_or_compute, print_table
from ribs.archives import GridArchive
from ribs.emitters import EvolutionStrategyEmitter, GaussianEmitter, IsoLineEmitter
from ribs.schedulers import Scheduler
from torch import nn

import deap_nets as dn

POPULATION, EMITTER_COUNT, ARCHIVE_SHAPE = 150, 5, (50, 50)
LANDER_SEED, LANDER_MAX_STEPS, LANDER_EPISODES = 52, 1000, 45_000
EMITTER_EVALUATIONS, EMITTER_SEEDS = 30_000, range(3)


class Task(NamedTuple):
    """`evaluate` maps a matrix of genomes to scores and measures."""

    model: nn.Module
    evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    measure_ranges: list[tuple[float, float]]
    qd_score_offset: float


@cache
def create_lander() -> Any:
    return gymnasium.make("LunarLander-v3").unwrapped


def run_lander_episode(genes: np.ndarray) -> tuple[float, float, float]:
    """Return a linear policy's return, and its x position and y velocity at the first contact."""
    environment, weights = create_lander(), genes.reshape(4, 8)
    observation, _ = environment.reset(seed=LANDER_SEED)
    total_reward, lowest_velocity, impact = 0.0, np.inf, None
    for _ in range(LANDER_MAX_STEPS):
        action = int((weights @ observation).argmax())
        observation, reward, terminated, *_ = environment.step(action)
        total_reward += reward
        lowest_velocity = min(lowest_velocity, observation[3])
        if impact is None and (observation[6] or observation[7]):
            impact = observation[0], observation[3]
        if terminated:
            break
    return total_reward, *(impact or (observation[0], lowest_velocity))


def evaluate_landers(genomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    outcomes = np.array(list(map(run_lander_episode, genomes)))
    return outcomes[:, 0], outcomes[:, 1:]


def evaluate_pendulums(genomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score the height of a pendulum. The measures are its mean torque and its mean speed."""
    first, second = genomes[:, :48].reshape(-1, 16, 3), genomes[:, 48:]
    angle, speed = np.full(len(genomes), 3.0), np.zeros(len(genomes))
    totals, step_count = np.zeros((3, len(genomes))), 60
    for _ in range(step_count):
        observations = np.stack([np.cos(angle), np.sin(angle), speed / 4], axis=1)
        hidden = np.tanh(first @ observations[:, :, None])[:, :, 0]
        torque = np.tanh((hidden * second).sum(axis=1))
        speed = np.clip(speed + 0.75 * np.sin(angle) + 0.3 * torque, -8, 8)
        angle = angle + 0.05 * speed
        totals += 50 * (1 + np.cos(angle)), torque, np.abs(speed)
    return totals[0] / step_count, totals[1:].T / step_count


def evaluate_rastrigin(genomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score a shifted Rastrigin function. The measures are the means of the genome's halves."""
    shifted = 5 * genomes - 2
    cost = (shifted**2 - 10 * np.cos(2 * np.pi * shifted) + 10).mean(axis=1)
    measures = genomes.clip(-1, 1).reshape(len(genomes), 2, -1).mean(axis=2)
    return np.maximum(0, 100 - cost), measures


LANDER = Task(nn.Linear(8, 4, bias=False), evaluate_landers, [(-1, 1), (-3, 0)], -600)
PENDULUM_MODEL = nn.Sequential(
    nn.Linear(3, 16, bias=False), nn.Tanh(), nn.Linear(16, 1, bias=False), nn.Tanh()
)
EMITTER_TASKS = {
    "pendulum": Task(PENDULUM_MODEL, evaluate_pendulums, [(-1, 1), (0, 8)], 0),
    "rastrigin": Task(nn.Linear(20, 1, bias=False), evaluate_rastrigin, [(-1, 1)] * 2, 0),
}
CMA_MAE = {"ranker": "imp", "selection_rule": "mu", "restart_rule": "basic"}
# Each method's emitter, the name of its step size, and the learning rate of a CMA-MAE archive.
PYRIBS_METHODS: dict[str, tuple[Callable[..., Any], str, float | None]] = {
    "Gaussian": (GaussianEmitter, "sigma", None),
    "iso-line": (IsoLineEmitter, "iso_sigma", None),
    "CMA-ME": (EvolutionStrategyEmitter, "sigma0", None),
    "CMA-MAE": (partial(EvolutionStrategyEmitter, **CMA_MAE), "sigma0", 0.1),
}
STEP_SIZES = (0.1, 0.5)


def run_pyribs(task: Task, method: str, sigma: float, evaluations: int, seed: int) -> list[Any]:
    """Return the evaluations, CPU seconds, coverage and QD score after each generation."""
    started, (emitter_class, sigma_name, rate) = time.process_time(), PYRIBS_METHODS[method]
    gene_count = sum(parameter.numel() for parameter in task.model.parameters())
    create_archive = partial(
        GridArchive,
        solution_dim=gene_count,
        dims=ARCHIVE_SHAPE,
        ranges=task.measure_ranges,
        qd_score_offset=task.qd_score_offset,
        seed=seed,
    )
    archive = create_archive()
    if rate:
        archive = create_archive(learning_rate=rate, threshold_min=task.qd_score_offset)
    options = {"x0": np.zeros(gene_count), "batch_size": POPULATION // EMITTER_COUNT}
    emitters = [
        emitter_class(archive, seed=seed * EMITTER_COUNT + index, **options, **{sigma_name: sigma})
        for index in range(EMITTER_COUNT)
    ]
    scheduler, rows = Scheduler(archive, emitters, create_archive() if rate else None), []
    for count in range(POPULATION, evaluations + 1, POPULATION):
        scheduler.tell(*task.evaluate(scheduler.ask()))
        stats = scheduler.result_archive.stats
        seconds = time.process_time() - started
        rows.append([count, seconds, float(stats.coverage), float(stats.qd_score)])
    return rows


def run_ours(task: Task, evaluations: int, seed: int) -> list[Any]:
    """Return the same rows as `run_pyribs`, for the default settings."""
    started, rows = time.process_time(), []
    torch.manual_seed(seed)
    optimizer = dn.Optimizer(
        task.model,
        measure_ranges=task.measure_ranges,
        archive_shape=ARCHIVE_SHAPE,
        qd_score_offset=task.qd_score_offset,
        population=POPULATION,
        evaluations=evaluations,
        init="fresh",
        seed=seed,
    )
    seconds = []
    while candidates := optimizer.ask():
        outcomes = zip(*task.evaluate(np.stack([each.genes for each in candidates])), strict=True)
        optimizer.tell(dict(zip((each.id for each in candidates), outcomes, strict=True)))
        seconds.append(time.process_time() - started)
    for row, elapsed in zip(optimizer.get_result().logbook, seconds, strict=True):
        rows.append([row["evaluations"], elapsed, row["coverage"], row["qd_score"]])
    return rows


def evolve_landers(episodes: int) -> list[Any]:
    """Return the same rows as `run_pyribs`, from `evolve` with the default settings."""
    started, rows = time.process_time(), []

    def score_lander(model: nn.Module) -> tuple[float, list[float]]:
        total_reward, *measures = run_lander_episode(model.weight.numpy())
        return total_reward, measures

    def record_row(state: Any) -> None:
        if state.is_logged:
            row, seconds = state.logbook[-1], time.process_time() - started
            rows.append([row["evaluations"], seconds, row["coverage"], row["qd_score"]])
            print(*rows[-1], file=sys.stderr)

    dn.evolve(
        LANDER.model,
        dn.BlackBox(score_lander, measure_ranges=LANDER.measure_ranges),
        archive_shape=ARCHIVE_SHAPE,
        qd_score_offset=LANDER.qd_score_offset,
        population=POPULATION,
        evaluations=episodes,
        processes=1,
        callback=record_row,
        progress=False,
    )
    return rows


def compare_emitters() -> None:
    for task_name, task in EMITTER_TASKS.items():
        runners = {"deap_nets": partial(run_ours, task)} | {
            f"{method} {sigma}": partial(run_pyribs, task, method, sigma)
            for method in PYRIBS_METHODS
            for sigma in STEP_SIZES
        }
        rows = []
        for name, run in runners.items():
            final_rows = [
                load_or_compute(
                    f"qd/{task_name} {name} {seed}", partial(run, EMITTER_EVALUATIONS, seed)
                )[-1]
                for seed in EMITTER_SEEDS
            ]
            _, _, coverage, qd_score = np.median(final_rows, axis=0).tolist()
            rows.append([name, 100 * coverage, qd_score])
        print_table([task_name, "Coverage (%)", "QD score"], rows)


def compare_landers(names: list[str], episodes: int) -> None:
    runners = {
        "ours": partial(evolve_landers, episodes),
        "pyribs": partial(run_pyribs, LANDER, "CMA-ME", 1.0, episodes, 0),
    }
    histories = {
        name: load_or_compute(f"qd/lander {name} {episodes}", runners[name]) for name in names
    }
    rows = [[name, *history[-1]] for name, history in histories.items()]
    if len(histories) == 2:
        target = histories["pyribs"][-1][-1]
        reached = [row for row in histories["ours"] if row[-1] >= target]
        rows += [["ours, at pyribs' final QD score", *row] for row in reached[:1]]
    print_table(["Lander", "Episodes", "CPU seconds", "Coverage", "QD score"], rows)


if __name__ == "__main__":
    part, *arguments = sys.argv[1:] or ["emitters"]
    if part == "emitters":
        compare_emitters()
    else:
        names = part.split("-")[1:] or ["ours", "pyribs"]
        compare_landers(names, int(arguments[0]) if arguments else LANDER_EPISODES)
