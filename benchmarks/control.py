"""Linear policies against EvoTorch's GymNE at equal time, and the speed of a CMA-ES generation.

    python benchmarks/control.py returns bare peer cma
    python benchmarks/control.py vector
    python benchmarks/control.py returns --envs Hopper-v5 --seeds 0 --seconds 30

Each finished measurement is cached, so the same command resumes, and `table` prints the results.
A return is the mean of 100 fresh episodes in plain Gymnasium. Needs the extras control and peers.
"""

import argparse
import json
import logging
import time
from functools import partial
from itertools import product
from statistics import median

import gymnasium
import loky
import numpy as np
import torch
from common import RESULTS, create_timer, load_or_compute, print_table, time_alternately
from torch import nn
from vector_speed import print_vector_table

import deap_nets as dn

SECONDS = {
    "CartPole-v1": 10,
    "LunarLanderContinuous-v3": 60,
    "Swimmer-v5": 60,
    "Hopper-v5": 180,
    "HalfCheetah-v5": 300,
}
# PGPE with ClipUp: the noise on each weight, and the top speed as a share of the noise's length.
PGPE_SETTINGS = {
    "CartPole-v1": (0.15, 0.3),
    "LunarLanderContinuous-v3": (0.15, 0.3),
    "Swimmer-v5": (0.15, 0.3),
    "Hopper-v5": (0.15, 0.1),
    "HalfCheetah-v5": (0.05, 0.3),
}
CMA_FITNESS = ["black box", "data set"]
# Genes and population: EvoTorch's default population, and ours for a data set.
CMA_SIZES = [(100, 17), (100, 64), (1000, 24), (1000, 64)]
EPISODES, FIRST_SEED, BARE_SECONDS = 100, 1_000_000, 2
CORES = loky.cpu_count()


def compute_test_return(name, act):
    """Return the mean return of `act`, which maps a batch of observations to actions."""
    envs = [gymnasium.make(name) for _ in range(EPISODES)]
    running = {env: env.reset(seed=FIRST_SEED + n)[0] for n, env in enumerate(envs)}
    total = 0.0
    while running:
        for env, action in zip(list(running), act(np.array([*running.values()])), strict=True):
            running[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del running[env]
    return total / EPISODES


def measure_deap_nets(name, seconds, seed):
    env = dn.Environment(name)
    result = dn.evolve("linear", env, time_limit=seconds, seed=seed, progress=False)
    rate = result.metrics["environment_steps"] / result.metrics["seconds"]
    return {"return": compute_test_return(name, result.predict), "rate": rate}


def measure_evotorch(name, seconds, seed):
    """Give one process the time of all cores, as if Ray's actors scaled perfectly.

    Ray itself stays off, since starting it contacts cloud metadata and usage servers.
    """
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import GymNE

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    problem = GymNE(
        name,
        "Linear(obs_length, act_length)",
        observation_normalization=True,
        decrease_rewards_by=1.0 if name == "Hopper-v5" else None,
    )
    problem.manual_seed(seed)
    (noise, speed), genes = PGPE_SETTINGS[name], problem.solution_length
    algorithm = PGPE(
        problem,
        popsize=32,
        center_init=torch.zeros(genes),
        stdev_init=noise,
        stdev_learning_rate=0.1,
        center_learning_rate=speed * noise * genes**0.5 / 2,
        optimizer_config={"max_speed": speed * noise * genes**0.5},
    )
    started = time.perf_counter()
    while (spent := (time.perf_counter() - started) / CORES) < seconds:
        algorithm.step()
    rate = algorithm.status["total_interaction_count"] / spent
    policy = problem.to_policy(algorithm.status["center"])

    @torch.no_grad()
    def act(observations):
        outputs = policy(torch.tensor(observations, dtype=torch.float32)).numpy()
        return outputs.argmax(axis=1) if name == "CartPole-v1" else outputs

    return {"return": compute_test_return(name, act), "rate": rate}


def measure_step_rate(name, start):
    """Return the steps a second of one environment, on actions that were drawn beforehand."""
    env = gymnasium.make(name)
    env.reset(seed=0)
    actions, steps = [env.action_space.sample() for _ in range(1000)], 0
    time.sleep(max(0, start - time.time()))
    started = time.perf_counter()
    while (spent := time.perf_counter() - started) < BARE_SECONDS:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        steps += len(actions)
    return steps / spent


def measure_bare_stepping(name):
    """Step one environment on each core at the same time."""
    pool = loky.get_reusable_executor(CORES)
    list(pool.map(time.sleep, [0.5] * CORES))
    return {"rate": sum(pool.map(measure_step_rate, [name] * CORES, [time.time() + 1.5] * CORES))}


def measure_cma_generation(fitness, genes, population):
    """Return the milliseconds of a generation, on a linear model's squared error over 64 rows.

    A "black box" is called on one module at a time. A "data set" is scored in one batch.
    """
    from evotorch import Problem
    from evotorch.algorithms import CMAES
    from evotorch.neuroevolution import NEProblem

    model, x, y = nn.Linear(genes - 1, 1), torch.randn(64, genes - 1), torch.randn(64, 1)

    def error(module):
        return (module(x) - y).square().mean()

    def errors(weights):
        return (torch.addmm(weights[:, -1], x, weights[:, :-1].T) - y).square().mean(dim=0)

    if fitness == "black box":
        data, peer_problem = dn.BlackBox(error, maximize=False), NEProblem("min", model, error)
    else:
        data = dn.Dataset(train=(x, y), validation=(x, y), task="regression")
        shape = {"solution_length": genes, "initial_bounds": (-0.1, 0.1)}
        peer_problem = Problem("min", errors, vectorized=True, **shape)

    def time_generation():
        options = {"algorithm": "cma", "population": population, "conditioning": False}
        metrics = dn.evolve(model, data, generations=300, progress=False, **options).metrics
        return metrics["seconds"] / metrics["generations"]

    def create_peer_timer(separable):
        algorithm = CMAES(peer_problem, stdev_init=0.05, popsize=population, separable=separable)
        return create_timer(torch.no_grad()(algorithm.step))

    time_generation()
    return time_alternately(
        {
            "ours": time_generation,
            "full": create_peer_timer(False),
            "diagonal": create_peer_timer(True),
        }
    )


def run_measurement(part, measure, run):
    label = "_".join(map(str, (part, *run)))
    print(label, load_or_compute(f"control/{label}", partial(measure, *run)), flush=True)


def load_results(*parts):
    """Return every result so far whose name starts with these parts."""
    paths = sorted(RESULTS.glob(f"control/{'_'.join(map(str, parts))}_*.json"))
    return [json.loads(path.read_text()) for path in paths]


def format_median(results, key):
    low, *_, high = values = sorted([each[key] for each in results] * 2) or [np.nan] * 2
    spread = f" ({low:,.0f} to {high:,.0f})" if len(results) > 1 and key == "return" else ""
    return f"{median(values):,.0f}{spread}" if results else ""


def print_tables():
    runs = {tuple(path.stem.split("_")[1:3]) for path in RESULTS.glob("control/[rp]*.json")}
    rows = []
    for name, seconds in sorted(runs):
        own_results, peer_results = (
            load_results("returns", name, seconds),
            load_results("peer", name, seconds),
        )
        returns = [
            f"{len(own_results)}; {len(peer_results)}",
            *(format_median(r, "return") for r in (own_results, peer_results)),
        ]
        rates = [
            format_median(results, "rate")
            for results in (own_results, peer_results, load_results("bare", name))
        ]
        rows.append([name, seconds, *returns, *rates])
    header = ["Environment", "Seconds", "Seeds", "Return", "EvoTorch's"]
    print_table([*header, "Steps a second", "EvoTorch's", "Bare environments"], rows)
    header = ["Fitness", "Genes", "Population", "Ours, ms", "EvoTorch, full", "EvoTorch, diagonal"]
    print_table(header, [each.values() for each in load_results("cma")])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "parts", nargs="+", choices=["returns", "bare", "peer", "cma", "vector", "table"]
    )
    parser.add_argument("--envs", nargs="+", default=list(SECONDS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=int, help="Default: each environment's own budget.")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    runs = [
        (n, arguments.seconds or SECONDS.get(n, 60), s)
        for n in arguments.envs
        for s in arguments.seeds
    ]
    for name in arguments.envs * ("bare" in arguments.parts):
        load_or_compute(f"control/bare_{name}_{CORES}", partial(measure_bare_stepping, name))
    for run in runs * ("returns" in arguments.parts):
        run_measurement("returns", measure_deap_nets, run)
    if "peer" in arguments.parts:  # one run on each core
        list(
            loky.get_reusable_executor(CORES).map(
                partial(run_measurement, "peer", measure_evotorch), runs
            )
        )
    for fitness, (genes, population) in product(
        CMA_FITNESS, CMA_SIZES * ("cma" in arguments.parts)
    ):
        case = {"fitness": fitness, "genes": genes, "population": population}
        label = f"control/cma_{fitness[0]}_{genes:04}_{population}"
        load_or_compute(label, lambda case=case: case | measure_cma_generation(**case))
    print_tables()
    if "vector" in arguments.parts:
        print_vector_table()


if __name__ == "__main__":
    main()
