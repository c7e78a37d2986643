"""Time to a test accuracy without backpropagation, beside EvoTorch, EvoX and, as the limit, Adam.

Can be stopped and continued. Each row gives the median seconds to the target, counted from the
call and so with all set-up, and the test accuracy of the model that validation chose at the end.
"""

import argparse
import time
from functools import cache, partial
from itertools import product
from math import inf
from statistics import median
from typing import Any, NamedTuple

import torch
from common import TRIAL_SEED, format_percent, load_or_compute, print_table, tune_settings
from hidden_peers import PEERS, DiscontinuousActivation, iterate_batches
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

import deap_nets as dn
from deap_nets.genomes.whitening import fit_whitening

# Weights are kept this often in a run, and scored once its clock has stopped.
SNAPSHOTS = 20
MAX_TRIAL_SECONDS = 10
load = cache(dn.load_data)


class Case(NamedTuple):
    model: str
    data: str
    target: float
    seconds: float
    # The case whose trials choose the peers' settings.
    tuned_on: str


CASES = {
    "mlp": Case("mlp", "mnist", 0.97, 10, "mlp"),
    "mlp-fashion": Case("mlp", "fashion-mnist", 0.875, 30, "mlp"),
    "heaviside": Case("heaviside", "mnist", 0.963, 30, "heaviside"),
    "heaviside-long": Case("heaviside", "mnist", 0.97, 180, "heaviside"),
    "octaves": Case("octaves", "mnist", 0.94, 30, "heaviside"),
    "cnn": Case("cnn", "mnist", 0.98, 180, "mlp"),
    "linear": Case("linear", "mnist", 0.9177, 3, "linear"),
    "linear-fashion": Case("linear", "fashion-mnist", 0.8372, 3, "linear"),
}


def apply_log_staircase(x: Tensor) -> Tensor:
    """A staircase whose steps double in length. No default was tuned on it."""
    return x.relu().add(1).log2().ceil()


def create_model(name: str) -> nn.Sequential:
    if name == "octaves":
        first, second = nn.Linear(784, 128), nn.Linear(128, 64)
        return nn.Sequential(
            nn.Flatten(),
            first,
            DiscontinuousActivation(apply_log_staircase),
            second,
            DiscontinuousActivation(apply_log_staircase),
            nn.Linear(64, 10),
        )
    return dn.build_model(name, (1, 28, 28), 10, [128] if name == "mlp" else None)


@torch.no_grad()
def compute_accuracy(model: nn.Module, weights: Any, split: Any) -> float:
    vector_to_parameters(torch.as_tensor(weights), model.parameters())
    return (model(split[0]).argmax(dim=1) == split[1]).double().mean().item()


def find_time_to_target(target: float, model: nn.Module, snapshots: list[Any], test: Any) -> float:
    reached = (at for at, weights in snapshots if compute_accuracy(model, weights, test) >= target)
    return next(reached, inf)


def measure_default(case: Case, seed: int) -> dict[str, Any]:
    data, model, snapshots = load(case.data), create_model(case.model), []

    def save_snapshot(state: Any) -> None:
        if state.seconds >= (len(snapshots) + 1) * case.seconds / SNAPSHOTS or state.is_last:
            snapshots.append((time.perf_counter() - started, state.best))

    started = time.perf_counter()
    result = dn.evolve(
        model, data, time_limit=case.seconds, seed=seed, callback=save_snapshot, progress=False
    )
    snapshots = [(at, best.genes) for at, best in snapshots]
    return {
        "seconds": find_time_to_target(case.target, model, snapshots, data.test),
        "test": result.metrics["test_accuracy"],
        "algorithm": result.settings["algorithm"],
        "generations": result.metrics["generations"],
    }


@cache
def preprocess_splits(data_name: str, whitens: bool) -> dict[str, tuple[Tensor, Tensor]]:
    """Return flat rows that are centred, or whitened as `evolve` does it. This is not timed."""
    splits = {name: (x.flatten(1), y) for name, (x, y) in load(data_name).splits.items()}
    if whitens:
        whitening = fit_whitening(*splits["train"], centre=True, clip=True, keep_null_space=False)
        return {name: (whitening.apply(x), y) for name, (x, y) in splits.items()}
    mean = splits["train"][0].mean(dim=0)
    return {name: (x - mean, y) for name, (x, y) in splits.items()}


def train_peer(
    peer: str, case: Case, seed: int, whitens: bool, batch_size: int, **settings: Any
) -> tuple[nn.Module, list[Any], dict[str, Any]]:
    """Return the model, its weights over time, and the splits as it reads them."""
    torch.manual_seed(seed)
    layers = create_model(case.model)
    model = nn.Sequential(
        *(DiscontinuousActivation(m) if isinstance(m, dn.Heaviside) else m for m in layers)
    )
    splits = preprocess_splits(case.data, whitens and case.model != "cnn")
    if case.model == "cnn":
        splits = {name: (x.view(-1, 1, 28, 28), y) for name, (x, y) in splits.items()}
    step, weights = PEERS[peer][0](model, iterate_batches(splits["train"], batch_size), **settings)
    with torch.no_grad():
        step(0)  # imports and warm-up are not counted
        started, snapshots, spent = time.perf_counter(), [], 0.0
        while spent < 1:
            step(spent)
            spent = (time.perf_counter() - started) / case.seconds
            if spent * SNAPSHOTS >= len(snapshots) + 1 or spent >= 1:
                snapshots.append((spent * case.seconds, weights()))
    return model, snapshots, splits


def tune_peer(peer: str, name: str) -> dict[str, Any]:
    def run_trial(**settings: Any) -> float:
        case = CASES[name]._replace(seconds=min(CASES[name].seconds, MAX_TRIAL_SECONDS))
        model, snapshots, splits = train_peer(peer, case, TRIAL_SEED, **settings)
        return compute_accuracy(model, snapshots[-1][1], splits["validation"])

    return tune_settings(f"hidden/trials/{name}-{peer}", run_trial, PEERS[peer][1])


def measure_peer(peer: str, case: Case, seed: int) -> dict[str, Any]:
    settings = tune_peer(peer, case.tuned_on)
    model, snapshots, splits = train_peer(peer, case, seed, **settings)
    best = max(
        snapshots[-5:], key=lambda each: compute_accuracy(model, each[1], splits["validation"])
    )
    return {
        "seconds": find_time_to_target(case.target, model, snapshots, splits["test"]),
        "test": compute_accuracy(model, best[1], splits["test"]),
        "settings": settings,
    }


def measure_row(name: str, method: str, seed_count: int) -> list[Any]:
    case = CASES[name]
    measure = measure_default if method == "ours" else partial(measure_peer, method)
    runs = [
        load_or_compute(f"hidden/{name}-{method}-{seed}", partial(measure, case, seed))
        for seed in range(seed_count)
    ]
    seconds = median(run["seconds"] for run in runs)
    return [
        *(name, case.seconds, method, format_percent(run["test"] for run in runs)),
        *(f"{100 * case.target:g}", seconds if seconds < inf else "not reached"),
        runs[0].get("settings", ""),
    ]


def main() -> None:
    methods = ["ours", *PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print_table(
        ["case", "limit, s", "method", "test %", "target %", "seconds to it", "settings"],
        (
            measure_row(name, method, arguments.seeds)
            for name, method in product(arguments.cases, arguments.methods)
            if (name, method) != ("cnn", "evox")  # its problem has no convolutions
        ),
    )


if __name__ == "__main__":
    main()
