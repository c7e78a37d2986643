"""NSGA-II and the memetic algorithm, each beside what one would do without it.

sweep: the front of loss against the sum of squares, and `LogisticRegression` at 30 values of C.
accuracy: the most accurate member of the default front, and `ga`.
pruning: the front of accuracy against size, and global magnitude pruning, with fine-tuning or not.
memetic: the algorithm that tunes itself, in a third of the time of 20 Optuna trials (needs optuna).

Every measurement is saved as it ends, so the same command continues after a stop.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from itertools import count, takewhile
from pathlib import Path
from statistics import median
from typing import Any

import moocore
import numpy as np
import torch
import torch.nn.functional as F
from common import format_percent, load_or_compute, print_table
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.utils import prune

import deap_nets as dn
from deap_nets.models.named import build_model

LARGEST_SQUARES, SHARES, TRIALS, BATCH = 100, (0.1, 0.05), 20, 128
# A larger data set gets a time limit for its front, and fewer epochs.
MANY_ROWS = 10_000
Figures = dict[str, float]
Methods = dict[str, Callable[[], Figures]]
evolve = partial(dn.evolve, progress=False)


@cache
def load(name: str, target: str | None) -> dn.Dataset:
    if name == "table":
        shape = {"n_features": 40, "n_informative": 20, "n_classes": 5, "class_sep": 1.5}
        return dn.load_data(make_classification(6000, **shape, random_state=0))
    return dn.load_data(name, **({"target": target} if Path(name).suffix else {}))


@torch.no_grad()
def loss(model: nn.Module, split: Any) -> float:
    return F.cross_entropy(model(split.x), split.y).item()


@torch.no_grad()
def accuracy(model: nn.Module, split: Any) -> float:
    return (model(split.x).argmax(dim=1) == split.y).float().mean().item()


def new_mlp(data: dn.Dataset, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return build_model("mlp", data.shape, data.outputs)


def usual_epochs(data: dn.Dataset) -> range:
    return range(10 if len(data.train.y) > MANY_ROWS else 100)


def train(model: Any, data: dn.Dataset, epochs: Any, cost: Any = loss, **adam: float) -> float:
    """Run Adam in plain torch, keep the best epoch on validation data, and return its cost."""
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), fused=True, **adam), data.train
    best = cost(model, data.validation), deepcopy(model.state_dict())
    for _ in epochs:
        for rows in torch.randperm(len(y)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        if (now := cost(model, data.validation)) < best[0]:
            best = now, deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    return best[0]


def hypervolume(points: Any, data: dn.Dataset) -> float:
    return float(moocore.hypervolume(np.array(points), ref=[np.log(data.outputs), LARGEST_SQUARES]))


@cache
def swept_volume(data: dn.Dataset) -> float:
    x, y = data.train.x.flatten(1), data.train.y
    regression, points = LogisticRegression(max_iter=1000, warm_start=True), []
    for c in np.logspace(-4, 1, 30):
        regression.set_params(alpha=1 / c).fit(x.numpy(), y.numpy())
        rows = np.column_stack([regression.coef_, regression.intercept_])
        # Our model has an output for each of two classes, and so needs half the squares.
        rows = torch.tensor(np.vstack([-rows, rows]) / 2 if len(rows) == 1 else rows).float()
        logits = F.linear(x, rows[:, :-1], rows[:, -1])
        points.append([F.cross_entropy(logits, y).item(), rows.square().sum().item()])
        if rows[:, :-1].square().sum() > LARGEST_SQUARES:  # the rest lie past the corner too
            break
    return hypervolume(points, data)


def sweep(data: dn.Dataset, seed: int, seconds: float, _done: dict) -> Methods:
    def front(**options: Any) -> Figures:
        options |= {"time_limit": seconds} if len(data.train.y) > MANY_ROWS else {}
        objectives = ["loss", "sum-of-squares"]
        result = evolve(
            "linear", data, algorithm="nsga2", objectives=objectives, seed=seed, **options
        )
        volume = hypervolume([each.fitness.values for each in result.front], data)
        return {"hypervolume, %": volume / swept_volume(data), "s": result.metrics["seconds"]}

    return {"nsga2": front, "nsga2, 5 steps": partial(front, steps=5)}


def most_accurate(data: dn.Dataset, seed: int, _seconds: float, _done: dict) -> Methods:
    def run_algorithm(algorithm: str) -> Figures:
        result = evolve("linear", data, algorithm=algorithm, seed=seed)
        best = result.to_model(result.front.most_accurate()) if result.front else result.model
        return {
            "test accuracy, %": accuracy(best, data.test),
            "test loss of result.model": loss(result.model, data.test),
            "s": result.metrics["seconds"],
        }

    return {algorithm: partial(run_algorithm, algorithm) for algorithm in ("ga", "nsga2")}


def pruning(data: dn.Dataset, seed: int, seconds: float, _done: dict) -> Methods:
    @cache
    def trained() -> Any:
        train(model := new_mlp(data, seed), data, usual_epochs(data))
        return model

    def by_magnitude(share: float, tunes: bool) -> nn.Module:
        model, ends = deepcopy(trained()), time.perf_counter() + seconds * tunes
        layers = [(each, "weight") for each in model if isinstance(each, nn.Linear)]
        prune.global_unstructured(layers, prune.L1Unstructured, amount=1 - share)
        epochs = takewhile(lambda _: time.perf_counter() < ends, count())
        train(model, data, epochs, lambda *both: -accuracy(*both))
        return model

    def figures(model_at: Callable[[float], nn.Module]) -> Figures:
        return {f"test accuracy at {s}, %": accuracy(model_at(s), data.test) for s in SHARES}

    def front(**options: Any) -> Figures:
        options |= {"algorithm": "nsga2", "encoding": "mask", "time_limit": seconds, "seed": seed}
        result, size = (
            evolve(trained(), data, **options),
            sum(map(torch.numel, trained().parameters())),
        )
        return figures(lambda s: result.to_model(result.front.best_within(nonzeros=s * size)))

    return {
        "unpruned": lambda: figures(lambda _: trained()),
        "magnitude": lambda: figures(partial(by_magnitude, tunes=False)),
        "nsga2": front,
        "magnitude, fine-tuned": lambda: figures(partial(by_magnitude, tunes=True)),
        "nsga2, 5 steps": partial(front, steps=5),
    }


def memetic(data: dn.Dataset, seed: int, _seconds: float, done: dict) -> Methods:
    def figures(model: nn.Module, started: float) -> Figures:
        return {
            "s": time.perf_counter() - started,
            "validation loss": loss(model, data.validation),
            "test loss": loss(model, data.test),
            "test accuracy, %": accuracy(model, data.test),
        }

    def by_optuna() -> Figures:
        import optuna

        def trial(chosen: Any) -> float:
            lr = chosen.suggest_float("lr", 1e-4, 1e-1, log=True)
            decay = chosen.suggest_float("decay", 1e-6, 1e-2, log=True)
            models.append(new_mlp(data, seed))
            return train(models[-1], data, usual_epochs(data), lr=lr, weight_decay=decay)

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        train(new_mlp(data, seed), data, range(1))  # torch's optimisers are slow to import
        study, models = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
        started = time.perf_counter()
        study.optimize(trial, TRIALS)
        return figures(models[study.best_trial.number], started)

    def ours() -> Figures:
        evolve("mlp", data, algorithm="memetic", generations=1, steps=1)
        # A tenth of the time is reserved for the set-up and the report.
        limit, started = 0.3 * done["Optuna"]["s"], time.perf_counter()
        result = evolve("mlp", data, algorithm="memetic", time_limit=limit, seed=seed)
        return figures(result.model, started)

    return {"Optuna": by_optuna, "memetic": ours}


PARTS = {"sweep": sweep, "accuracy": most_accurate, "pruning": pruning, "memetic": memetic}


def measure(part: str, name: str, seed: int, arguments: Any) -> dict[str, Figures]:
    done: dict[str, Figures] = {}
    data, seconds = load(name, arguments.target), arguments.seconds
    for method, run in PARTS[part](data, seed, seconds, done).items():
        key = f"fronts/{part}-{Path(name).stem}-{seconds:g}s-{seed}-{method}"
        done[method] = load_or_compute(key, run)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--data", nargs="+", default=["digits", "table", "fashion-mnist"])
    parser.add_argument("--target", help="the label's column, where the data is a file")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    for part in arguments.parts:
        for name in arguments.data:
            runs = [measure(part, name, seed, arguments) for seed in range(arguments.seeds)]
            columns, rows = list(next(iter(runs[0].values()))), []
            for method in runs[0]:
                values = {column: [run[method][column] for run in runs] for column in columns}
                rows.append(
                    [
                        method,
                        *((format_percent if "%" in c else median)(values[c]) for c in columns),
                    ]
                )
            print_table([f"{part}, {name}", *columns], rows)


if __name__ == "__main__":
    main()
