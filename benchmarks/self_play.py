"""Tic-tac-toe by self-play: how often the policy loses 1,000 games against a random player.

    python benchmarks/self_play.py [--seconds 60 | --generations N] [--algorithms default cma]

It runs the cells of notebooks/6-game.ipynb that have the tag "self-play", so it measures the code
that the notebook shows. The policy starts half of the games. Finished seeds are not repeated.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common import format_percent, load_or_compute, print_table

NOTEBOOK = Path(__file__).parent.parent / "notebooks" / "6-game.ipynb"
EVALUATION_SEED = 12345


def load_notebook_definitions() -> dict[str, Any]:
    """Execute the tagged cells, and return their namespace."""
    namespace: dict[str, Any] = {}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if "self-play" in cell["metadata"].get("tags", ()):
            exec("".join(cell["source"]), namespace)
    return namespace


def measure_seed(seed: int, algorithm: str, budget: dict[str, float]) -> dict[str, Any]:
    """Train one policy, and play it against the random player."""
    notebook = load_notebook_definitions()
    options = budget if algorithm == "default" else {**budget, "algorithm": algorithm}
    result, _ = notebook["train_by_self_play"](seed=seed, **options)
    torch.manual_seed(EVALUATION_SEED)
    win_rate, loss_rate = notebook["measure_against_random_player"](result.model)
    return {
        "generations": result.metrics["generations"],
        "win_rate": win_rate,
        "loss_rate": loss_rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--generations", type=int, help="a budget in place of --seconds")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--algorithms", nargs="+", default=["default", "cma"])
    arguments = parser.parse_args()
    name, value = (
        ("generations", arguments.generations)
        if arguments.generations
        else ("time_limit", arguments.seconds)
    )

    def measure_algorithm(algorithm: str) -> list[Any]:
        runs = [
            load_or_compute(
                f"self-play/{algorithm}-{name}-{value:g}-{seed}",
                partial(measure_seed, seed, algorithm, {name: value}),
            )
            for seed in range(arguments.seeds)
        ]
        rates = [format_percent(run[rate] for run in runs) for rate in ("win_rate", "loss_rate")]
        return [algorithm, int(median(run["generations"] for run in runs)), *rates]

    header = ["Algorithm", "Generations", "Won, %", "Lost, %"]
    print_table(header, map(measure_algorithm, arguments.algorithms))


if __name__ == "__main__":
    main()
