"""Evolving a metric directly from a trained model, on real data with a rare class.

Two tasks: scikit-learn's diabetes patients, of whom the worst 12% after a year are the rare
class, and Fashion-MNIST's shirts (10%) against all other garments.
"""

from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import torch
from common import print_table
from sklearn.datasets import load_diabetes
from torch import Tensor

import deap_nets as dn

SEEDS, SHIRT = 5, 6
# Rows are the truth. Missing the rare class costs ten false alarms.
COSTS = torch.tensor([[0.0, 1.0], [10.0, 0.0]])


def macro_f1(outputs: Tensor, targets: Tensor) -> Tensor:
    counts = torch.bincount(2 * targets + (outputs[:, 1] > outputs[:, 0]), minlength=4).view(2, 2)
    return (2 * counts.diag() / (counts.sum(0) + counts.sum(1)).clamp(min=1)).mean()


def cost(outputs: Tensor, targets: Tensor) -> Tensor:
    return COSTS[targets, (outputs[:, 1] > outputs[:, 0]).long()].mean()


def tasks() -> dict[str, tuple[Any, Any]]:
    x, progression = load_diabetes(return_X_y=True)
    images, garments = dn.load_data("fashion-mnist").train
    return {
        "diabetes": (x / x.std(axis=0), (progression > np.quantile(progression, 0.88)).astype(int)),
        "shirts": (images.flatten(1), (garments == SHIRT).long()),
    }


def with_best_threshold(model: torch.nn.Module, data: dn.Dataset, objective: dn.Objective) -> float:
    """The usual remedy: keep the model and move its threshold, chosen on validation rows."""
    shifts = [torch.tensor([0.0, shift]) for shift in np.linspace(-4, 4, 81).tolist()]
    outputs, pick = model(data.validation.x), max if objective.maximize else min
    shift = pick(shifts, key=lambda each: objective.fn(outputs + each, data.validation.y))
    return objective.fn(model(data.test.x) + shift, data.test.y).item()


def rows() -> Iterator[list[Any]]:
    for name, pair in tasks().items():
        splits = [dn.load_data(pair, split_seed=seed) for seed in range(SEEDS)]
        adam = {
            "algorithm": "adam",
            "generations": 300 if name == "diabetes" else 15,
            "batch_size": 256,
            "conditioning": False,
        }
        lr = 0.01 if name == "diabetes" else 0.001
        models = [dn.evolve("linear", data, lr=lr, **adam).model for data in splits]
        for objective in (dn.Objective(macro_f1, maximize=True), dn.Objective(cost)):
            scores = []
            for data, model in zip(splits, models, strict=True):
                options = {"init": "model", "generations": 150, "batch_size": 4096}
                evolved = dn.evolve(model, data, objectives=[objective], **options)
                trained = objective.fn(model(data.test.x), data.test.y).item()
                moved = with_best_threshold(model, data, objective)
                scores.append([trained, moved, evolved.metrics[f"test_{objective.name}"]])
            gains = [
                (evolved - trained) * (1 if objective.maximize else -1)
                for trained, _, evolved in scores
            ]
            wins = f"{sum(gain > 0 for gain in gains)} of {SEEDS}"
            yield [name, objective.name, *map(median, zip(*scores, strict=True)), wins]


if __name__ == "__main__":
    header = [
        "task",
        "test metric",
        "trained",
        "threshold moved",
        "evolved",
        "evolved beats trained",
    ]
    print_table(header, rows())
