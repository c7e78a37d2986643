"""The blog's recipe: a generation beside plain NumPy, and with --full the whole run."""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from common import create_timer, format_percent, print_table, run_or_resume, time_alternately

import deap_nets as dn

PUBLISHED = {"mnist": 91.77, "fashion-mnist": 83.72}
ISLAND_COUNT, POPULATION_SIZE, BATCH_SIZE = 4, 4, 16


def create_numpy_step(data: dn.Dataset) -> Callable[[], None]:
    """Return one generation of one island, written as the post describes it."""
    rng = np.random.default_rng(0)
    x, targets = data.train.x.flatten(1).numpy(), np.eye(10)[data.train.y]
    best = [rng.uniform(-1 / 784, 1 / 784, shape) for shape in ((784, 10), (10,))]

    def mutate(values: np.ndarray) -> np.ndarray:
        return values + rng.uniform(-0.001, 0.001, values.shape) * (rng.random(values.shape) < 0.01)

    def run_generation() -> None:
        rows = rng.integers(len(x), size=BATCH_SIZE)
        batch, expected, scored = x[rows].astype(float), targets[rows], []
        for _ in range(POPULATION_SIZE):
            weight, bias = map(mutate, best)
            logits = batch @ weight + bias
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            error = np.square(odds / odds.sum(axis=1, keepdims=True) - expected).sum()
            scored.append((error, weight, bias))
        best[:] = min(scored, key=lambda each: each[0])[1:]

    return run_generation


def measure_generation_times(data: dn.Dataset) -> dict[str, float]:
    """Return the milliseconds of one island's generation on one core: NumPy's and the preset's."""
    round_length, model = 1000, torch.nn.Linear(784, 10)

    def time_preset() -> float:
        options = {"generations": 1, "meet_every": round_length, "processes": 1, "progress": False}
        first, last = dn.evolve(model, data, preset="blog", **options).logbook.select("seconds")
        return (last - first) / (round_length * ISLAND_COUNT)

    time_preset()
    return time_alternately(
        {"numpy": create_timer(create_numpy_step(data)), "preset": time_preset}, rounds=5
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", nargs="*", choices=PUBLISHED, help="can be stopped and continued")
    arguments = parser.parse_args()
    if arguments.full is None:
        numpy_ms, preset_ms = measure_generation_times(dn.load_data("mnist")).values()
        header = ["plain NumPy, µs", "blog preset, µs", "ratio"]
        print_table(header, [[1e3 * numpy_ms, 1e3 * preset_ms, numpy_ms / preset_ms]])
        return
    rows = []
    for name in arguments.full or PUBLISHED:
        result = run_or_resume(f"blog/{name}", "linear", dn.load_data(name), preset="blog")
        dn.plots.save_figures(result, animation=True)
        figures = [
            format_percent([result.metrics[f"{s}_accuracy"]]) for s in ("validation", "test")
        ]
        rows.append([name, *figures, str(PUBLISHED[name])])
    print_table(["data", "validation %", "test %", "published test %"], rows)


if __name__ == "__main__":
    main()
