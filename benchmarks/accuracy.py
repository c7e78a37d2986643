"""Accuracy against time for a 784 -> 10 classifier, beside EvoTorch and logistic regression.

The script resumes where it was stopped.
"""

import argparse
import time
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import blog
import peers
import torch
import torch.nn.functional as F
from common import RESULTS, format_percent, load_or_compute, print_table
from sklearn.linear_model import LogisticRegression

import deap_nets as dn

PEER_SECONDS, TRIAL_SECONDS, PEER_BATCH = 60, 6, 512
STEP_SIZES, NOISE_SIZES = (0.0003, 0.001, 0.003), (0.003, 0.02)
# The number of seeds for each time limit.
SEED_COUNTS = {3: 3, 30: 3}


def run_evotorch(data: dn.Dataset, step: float, noise: float, seconds: float) -> dict[str, float]:
    """Run PGPE with Adam, scoring in one matrix product, and return the best mean's accuracies."""
    torch.manual_seed(0)
    splits = {name: (x.flatten(1), y) for name, (x, y) in data.splits.items()}

    def compute_outputs(genomes: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        products = genomes[:, :7840].reshape(-1, 784) @ x.T
        return products.view(len(genomes), 10, -1) + genomes[:, 7840:, None]

    def compute_loss(genomes: torch.Tensor) -> torch.Tensor:
        rows = torch.randint(len(data.train.x), (PEER_BATCH,))
        x, y = (part[rows] for part in splits["train"])
        return F.cross_entropy(
            compute_outputs(genomes, x), y.expand(len(genomes), -1), reduction="none"
        ).mean(1)

    def compute_accuracy(genes: torch.Tensor, split: str) -> float:
        x, y = splits[split]
        return (compute_outputs(genes[None], x)[0].argmax(0) == y).float().mean().item()

    algorithm = peers.pgpe(7850, compute_loss, 100, step, noise)
    start_time, means = time.perf_counter(), []
    while time.perf_counter() - start_time < seconds:
        algorithm.run(50)
        means.append(torch.as_tensor(algorithm.status["center"]).clone())
    best = max(means, key=partial(compute_accuracy, split="validation"))
    return {split: compute_accuracy(best, split) for split in ("validation", "test")}


def tune_evotorch(name: str, data: dn.Dataset) -> list[Any]:
    """Short trials favour large steps, so run the best step and a third of it for the full time."""

    def run_trial(step: float, noise: float, seconds: float) -> dict[str, float]:
        key = f"accuracy/{name}-evotorch-{step:.2g}-{noise}-{seconds}"
        return load_or_compute(key, partial(run_evotorch, data, step, noise, seconds))

    grid = product(STEP_SIZES, NOISE_SIZES)
    step, noise = max(grid, key=lambda pair: run_trial(*pair, TRIAL_SECONDS)["validation"])
    step = max(
        (step, step / 3), key=lambda each: run_trial(each, noise, PEER_SECONDS)["validation"]
    )
    label = f"EvoTorch PGPE (step {step:.2g}, noise {noise})"
    return [label, PEER_SECONDS, 1, format_percent([run_trial(step, noise, PEER_SECONDS)["test"]])]


def fit_logistic_regression(data: dn.Dataset) -> dict[str, float]:
    start_time = time.perf_counter()
    model = LogisticRegression(alpha=20, max_iter=300, tol=3e-4).fit(
        data.train.x.flatten(1), data.train.y
    )
    seconds = time.perf_counter() - start_time
    return {"seconds": seconds, "test": model.score(data.test.x.flatten(1), data.test.y)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=blog.PUBLISHED, default=list(blog.PUBLISHED))
    for name in parser.parse_args().data:
        data, rows = dn.load_data(name), []
        for limit, seeds in SEED_COUNTS.items():
            directory = RESULTS / f"accuracy/{name}-{limit}"
            study = dn.compare("linear", data, ["ga"], seeds=seeds, time_limit=limit, out=directory)
            runs = study.to_dataframe()
            rows.append(
                ["ga", median(runs["seconds"]), seeds, format_percent(runs["test_accuracy"])]
            )
        rows.append(tune_evotorch(name, data))
        fitted = load_or_compute(
            f"accuracy/{name}-logistic", partial(fit_logistic_regression, data)
        )
        rows.append(["logistic regression", fitted["seconds"], 1, format_percent([fitted["test"]])])
        # Its islands share two cores perfectly in this estimate.
        cost = blog.generation_times(data)["numpy"] / 1e3 * blog.GENERATIONS / 2
        rows.append(
            ["the blog in NumPy (extrapolated; as published)", cost, 1, str(blog.PUBLISHED[name])]
        )
        print_table([name, "seconds", "seeds", "test %"], rows)


if __name__ == "__main__":
    main()
