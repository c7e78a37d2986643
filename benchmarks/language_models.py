"""Language models tuned on a reward, beside a sequential evolution strategy and TRL's GRPO.

`sentiment` and `arithmetic` run `evolve` with only a time limit. `evolve`, `sequential` and `grpo`
measure the time to 95% positive completions, after the peers' trials on validation prompts.
Each finished run is saved, and is not repeated.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from math import inf
from typing import Any

import torch
from common import TRIAL_SEED, load_or_compute, print_table, tune_settings
from language_peers import StopCondition, get_block_matrices, train_grpo, train_sequential
from language_tasks import Workload, load_arithmetic, load_sentiment

import deap_nets as dn

Record = dict[str, Any]
Trainer = Callable[..., int]
TARGET_POSITIVE_SHARE, MAX_LOSS_INCREASE = 0.95, 0.5
# The target is checked after this many seconds, or after the time has grown by this factor.
MIN_CHECK_INTERVAL, CHECK_GROWTH = 5, 1.1


def train_with_defaults(workload: Workload, seed: int, should_stop: StopCondition) -> int:
    model = deepcopy(workload.model)

    def load_best(state: Any) -> Any:
        genes = torch.from_numpy(state.best.genes)
        torch.nn.utils.vector_to_parameters(genes, get_block_matrices(model))
        return model

    return dn.evolve(
        workload.model,
        workload.create_task(),
        seed=seed,
        callback=lambda state: should_stop(partial(load_best, state)),
        progress=False,
    ).metrics["generations"]


def measure_time_to_target(
    workload: Workload, train: Trainer, max_seconds: float, seed: int
) -> Record:
    """Train until the test prompts reach the target. The clock stops during each check."""
    record, start_time = {"seconds": 0.0}, time.perf_counter()

    def should_stop(get_model: Callable[[], Any]) -> bool:
        nonlocal record, start_time
        seconds, previous = time.perf_counter() - start_time, record["seconds"]
        if seconds < min(max_seconds, max(previous + MIN_CHECK_INTERVAL, previous * CHECK_GROWTH)):
            return False
        record = workload.evaluate(get_model(), workload.test) | {"seconds": seconds}
        start_time = time.perf_counter() - seconds
        return record["success"] >= TARGET_POSITIVE_SHARE or seconds >= max_seconds

    step_count = train(workload, seed, should_stop)
    return record | {"steps": step_count}


def run_trial(workload: Workload, train: Trainer, seconds: float, **settings: Any) -> float:
    """Return the validation reward after `seconds`, or minus infinity if the text degrades."""
    record, deadline = {}, time.perf_counter() + seconds

    def should_stop(get_model: Callable[[], Any]) -> bool:
        if time.perf_counter() >= deadline:
            record.update(workload.evaluate(get_model(), workload.validation))
        return bool(record)

    train(workload, TRIAL_SEED, should_stop, **settings)
    first_loss = workload.evaluate(workload.model, workload.validation)["loss"]
    return record["reward"] if record["loss"] < first_loss + MAX_LOSS_INCREASE else -inf


def measure_fixed_time(workload: Workload, seconds: float, seed: int) -> Record:
    """Evolve with only a time limit, and evaluate the returned model on the test prompts."""
    task, start_time = workload.create_task(), time.perf_counter()
    result = dn.evolve(workload.model, task, time_limit=seconds, seed=seed, progress=False)
    record = {"seconds": time.perf_counter() - start_time, "steps": result.metrics["generations"]}
    return workload.evaluate(result.model, workload.test) | record


# The seconds of a trial, and the values that are tried.
PEERS = {
    "sequential": (
        train_sequential,
        60,
        {
            "population": [8, 16, 4],
            "sigma": [0.1, 0.05, 0.2],
            "rate": [0.4, 0.2, 0.8],
            "prompt_count": [8, 2],
        },
    ),
    "grpo": (
        train_grpo,
        20,
        {"rate": [5e-5, 1.5e-5, 1.5e-4], "prompt_count": [4, 2, 8], "temperature": [1.0, 0.7]},
    ),
}
MAX_SECONDS = {"sentiment": 90, "arithmetic": 180, "evolve": 200, "sequential": 400, "grpo": 120}


def measure_part(part: str, workload: Workload, seed_count: int) -> dict[str, Record]:
    seconds = MAX_SECONDS[part]
    if part in PEERS:
        train, trial_seconds, choices = PEERS[part]
        trial = partial(run_trial, workload, train, trial_seconds)
        settings = tune_settings(f"language-models/trials/{part}", trial, choices)
        print(f"\n{part}: {settings}")
        measure = partial(measure_time_to_target, workload, partial(train, **settings))
    elif part == "evolve":
        measure = partial(measure_time_to_target, workload, train_with_defaults)
    else:
        measure = partial(measure_fixed_time, workload)
    runs = {"first model": partial(workload.evaluate, workload.model, workload.test)}
    runs |= {f"seed {seed}": partial(measure, seconds, seed) for seed in range(seed_count)}
    return {
        name: load_or_compute(f"language-models/{part}/{name}", run) for name, run in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=MAX_SECONDS, default=list(MAX_SECONDS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    get_sentiment = cache(load_sentiment)
    columns = ["success", "reward", "loss", "seconds", "steps", "samples"]
    for part in arguments.parts:
        workload = load_arithmetic() if part == "arithmetic" else get_sentiment()
        records = measure_part(part, workload, arguments.seeds)
        rows = ([name, *(each.get(key, "") for key in columns)] for name, each in records.items())
        print_table([part, *columns], rows)


if __name__ == "__main__":
    main()
