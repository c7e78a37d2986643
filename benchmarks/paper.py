"""Table II and Figures 5 to 10 of arXiv 2410.20234 on CIFAR-10, on one backbone.

Stop it at any time: the same command continues.
"""

import argparse
from statistics import median
from typing import Any

import loky
import numpy as np
from common import RESULTS, format_percent, print_table
from matplotlib.figure import Figure

import deap_nets as dn

METHODS: dict[str, dict[str, Any]] = {
    "Adam": {"preset": "paper-adam"},
    "GA": {"preset": "paper-ga"},
    "GA, generational": {"preset": "paper-ga", "survival": "generational"},
    "GA, binary": {"preset": "paper-ga", "encoding": "binary"},
    "PSO": {"preset": "paper-pso"},
    "NSGA-II": {"preset": "paper-nsga2"},
    "memetic": {"preset": "paper-memetic"},
    # The real-coded run has nearly converged by then, and a generation takes several seconds.
    "memetic, Gray": {"preset": "paper-memetic", "encoding": "gray", "generations": 20},
}
FIGURES = {
    "Figure 5": ["memetic", "Adam", "GA"],
    "Figure 6": ["GA", "NSGA-II"],
    "Figure 7": ["GA", "GA, binary", "PSO"],
    "Figure 8": ["GA", "GA, generational"],
    "Figure 10": ["memetic", "memetic, Gray"],
}
Runs = dict[str, list[dn.Result]]


def format_best_accuracy(results: list[dn.Result], x_column: str, limit: float) -> str:
    """Return the best validation accuracy that the runs had reached by a generation or a second."""
    curves = [np.array(each.logbook.select(x_column, "validation_accuracy")) for each in results]
    return format_percent(accuracy[times <= limit].max() for times, accuracy in curves)


def print_tables(runs: Runs) -> None:
    def get_median_seconds(name: str) -> float:
        return median(result.metrics["seconds"] for result in runs[name])

    def format_accuracies(name: str) -> list[str]:
        splits = ("train", "validation", "test")
        return [
            format_percent(r.metrics[f"{split}_accuracy"] for r in runs[name]) for split in splits
        ]

    header = ["method", "train %", "validation %", "test %", "seconds"]
    print_table(
        header, ([name, *format_accuracies(name), get_median_seconds(name)] for name in runs)
    )
    rows = []
    for first, *others in FIGURES.values():
        for other in others:
            shorter = min(get_median_seconds(first), get_median_seconds(other))
            pair = [format_best_accuracy(runs[name], "seconds", shorter) for name in (first, other)]
            rows.append([first, other, shorter, *pair])
    print_table(["A", "B", "equal seconds", "A validation %", "B validation %"], rows)
    generations = (1, 20, 40, 100)
    print_table(
        ["validation % by generation", *map(str, generations)],
        (
            [name, *(format_best_accuracy(runs[name], "generation", m) for m in generations)]
            for name in FIGURES["Figure 5"]
        ),
    )
    print_table(
        ["training % at the end", "best individual"],
        (
            [name, format_percent(r.logbook[-1]["train_accuracy"] for r in runs[name])]
            for name in runs
        ),
    )


def save_figures(runs: Runs) -> None:
    figure = Figure(figsize=(10, 2.7 * len(FIGURES)), layout="constrained")
    for (title, names), row in zip(FIGURES.items(), figure.subplots(len(FIGURES), 2), strict=True):
        for x_column, ax in zip(("generation", "seconds"), row, strict=True):
            dn.plots.compare({name: runs[name] for name in names}, x=x_column, ax=ax)
        row[0].set_title(title, loc="left")
    figure.savefig(RESULTS / "paper/comparisons.png", dpi=80)
    figure = Figure(figsize=(12, 8.5), layout="constrained")
    (layers, roc), spreads = figure.subplots(2, 2, height_ratios=(3, 2))
    dn.plots.architecture(runs["memetic"][0], ax=layers).set_title("Figure 1", loc="left")
    dn.plots.roc(runs["memetic"][0], ax=roc).set_title("Figure 9", loc="left")
    titles = {"sbx": "Figure 2", "polynomial": "Figures 3 and 4"}
    for ax, (operator, title) in zip(spreads, titles.items(), strict=True):
        dn.plots.operator_spread(operator, ax=ax).set_title(title, loc="left")
    figure.savefig(RESULTS / "paper/method.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="the name, or the path of an .npz")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    data = dn.load_data(arguments.data)
    # One run at a time on every core, since their seconds are compared too.
    shared = {"seeds": arguments.seeds, "log_every": 1, "threads": loky.cpu_count()}
    runs = dn.compare("linear", data, METHODS, out=RESULTS / "paper", **shared).results
    print_tables(runs)
    save_figures(runs)


if __name__ == "__main__":
    main()
