"""Seeded scores and processor times of every algorithm on every kind of problem.

It uses only public names, so it runs on any release. Record one, then compare another with it:

    PYTHONPATH=OLD_CHECKOUT python benchmarks/regression.py --save old.json
    python benchmarks/regression.py --against old.json
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import torch
from common import print_table
from torch import nn

import deap_nets as dn

SCORE_ONLY = ("ga", "es", "ars", "cma", "pso", "steady-state", "generational", "islands", "nsga2")
SEEDS = range(3)


def compute_distance(model: nn.Module) -> torch.Tensor:
    return (nn.utils.parameters_to_vector(model.parameters()) - 0.5).square().sum()


def run_case(problem: str, algorithm: str, seed: int) -> tuple[float, float]:
    """Return the test score and the processor seconds of one short run."""
    options = {"algorithm": algorithm, "seed": seed, "progress": False, "generations": 60}
    options |= {} if algorithm == "adam" else {"population": 16}
    if algorithm in ("islands", "nsga2", "memetic", "adam") or problem == "environment":
        options["generations"] = 3 if algorithm == "islands" else 8
    if problem == "data set":
        model, data, metric = "mlp", dn.load_data("digits"), "test_accuracy"
        options |= {"hidden": [16]} | ({"processes": 1} if algorithm == "islands" else {})
    elif problem == "black box":
        model, metric = nn.Linear(20, 1), "test_score"
        data = dn.BlackBox(compute_distance, maximize=False)
        options |= {"processes": 1, "init": "fresh"}
    else:
        model, metric = "linear", "test_return"
        data = dn.Environment("CartPole-v1", max_episode_steps=100)
        options |= {"processes": 1} | ({"crossover": "sbx"} if algorithm == "nsga2" else {})
    started = time.process_time()
    score = dn.evolve(model, data, **options).metrics[metric]
    return score, time.process_time() - started


def format_scores(runs: list[list[float]]) -> str:
    scores = [score for score, _ in runs]
    return f"{median(scores):.3g} ({min(scores):.3g} to {max(scores):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases = [("data set", name) for name in (*SCORE_ONLY, "units", "memetic", "adam")]
    cases += [(problem, name) for problem in ("black box", "environment") for name in SCORE_ONLY]
    results = {" ".join(case): [run_case(*case, seed) for seed in SEEDS] for case in cases}
    if arguments.save:
        arguments.save.write_text(json.dumps(results))
    recorded = json.loads(arguments.against.read_text()) if arguments.against else results
    rows = []
    for name, runs in results.items():
        old_seconds, seconds = (median(s for _, s in each) for each in (recorded[name], runs))
        rows.append(
            [
                name,
                format_scores(recorded[name]),
                format_scores(runs),
                old_seconds,
                seconds / old_seconds,
            ]
        )
    print_table(["case", "recorded score", "score", "recorded seconds", "time ratio"], rows)


if __name__ == "__main__":
    main()
