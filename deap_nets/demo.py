"""`python -m deap_nets.demo`: the paper's three algorithms train a linear classifier on digits."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from deap_nets import plots
from deap_nets.data.loading import load_data
from deap_nets.evolution import evolve
from deap_nets.plots.saving import write_figures
from deap_nets.runs.result import Result

TEXTBOOK_OPERATORS = {"crossover": "sbx", "mutation": "gaussian"}
# For each method: a one-line description, and the options of `evolve`.
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "GA": (
        "tournament selection, SBX crossover and Gaussian mutation, without gradients",
        {"algorithm": "steady-state", "generations": 200, **TEXTBOOK_OPERATORS},
    ),
    "Memetic": (
        "the same GA, and 5 Adam steps are written back into each child (Lamarckian)",
        {"algorithm": "memetic", "generations": 40, "steps": 5, **TEXTBOOK_OPERATORS},
    ),
    "NSGA-II": (
        "a Pareto front of the loss against the sum of squared weights, without gradients",
        {"algorithm": "nsga2", "generations": 40, "objectives": ["loss", "sum-of-squares"]},
    ),
}


def format_table(results: dict[str, Result]) -> str:
    """Return a row for each method, with its cost and the accuracy of the model that it returns."""
    rows = {
        name: {
            "generations": result.logbook[-1]["generation"],
            "evaluations": f"{result.logbook[-1]['evaluations']:,}",
            "seconds": f"{result.logbook[-1]['seconds']:.1f}",
            **{
                split: f"{result.metrics[f'{split}_accuracy']:.1%}"
                for split in ("train", "validation", "test")
            },
        }
        for name, result in results.items()
    }
    return pd.DataFrame(rows).T.to_string()


def save_demo_figures(results: dict[str, Result], output_directory: Path) -> list[Path]:
    """Save the learning curves, a confusion matrix and the Pareto front, and return the paths."""
    figure_functions: dict[str, Any] = {
        "accuracy": partial(plots.compare, results, "accuracy"),
        "memetic-confusion": partial(plots.confusion, results["Memetic"]),
        "nsga2-front": partial(plots.front, results["NSGA-II"]),
    }
    return write_figures(figure_functions, output_directory, "png")


def main(argv: list[str] | None = None) -> None:
    """Run the methods, print their table and save their figures."""
    parser = argparse.ArgumentParser(prog="python -m deap_nets.demo", description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/demo", help="the figures' directory")
    output_directory = parser.parse_args(argv).out
    data, results = load_data("digits"), {}
    print("Evolving a linear classifier on 8 x 8 images of digits.\n")
    for name, (description, options) in METHODS.items():
        print(f"{name}: {description}", flush=True)
        results[name] = evolve("linear", data, seed=0, **options)
    print(f"\n{format_table(results)}\n", flush=True)
    for path in save_demo_figures(results, output_directory):
        print(f"Saved {path}")


if __name__ == "__main__":
    main()
