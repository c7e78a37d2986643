"""Time and peak memory at ten times the genes, rows or population, each in a fresh process."""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import workloads
from common import print_table
from torch import nn

import deap_nets as dn


def get_peak_megabytes() -> float:
    if sys.platform == "linux":  # there, ru_maxrss is inherited from the parent process
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_generation(inputs: int, rows: int, population: int, algorithm: str) -> list[float]:
    """Return a generation's milliseconds, the peak, and the peak beyond the imports."""
    options = {**workloads.STEADY_STATE, "algorithm": algorithm}
    workloads.Workload(lambda: nn.Linear(64, 10), (64,), 256).evolve_timer(0, **options)
    baseline_megabytes = psutil.Process().memory_info().rss / 1e6
    workload = workloads.Workload(lambda: nn.Linear(inputs, 10), (inputs,), rows, population)
    measure = workload.evolve_timer(**options)
    return [
        1e3 * min(measure(), measure()),
        get_peak_megabytes(),
        get_peak_megabytes() - baseline_megabytes,
    ]


def load_and_score(path: Path) -> list[float]:
    """Return the seconds to load, the seconds to score 100 individuals, and the peak."""
    load_data, make_toolbox = (
        dn.load_data,
        dn.make_toolbox,
    )  # imports them baseline_megabytes the timing
    start_time = time.perf_counter()
    data = load_data(path)
    load_seconds = time.perf_counter() - start_time
    toolbox = make_toolbox(nn.Linear(784, 10), data)
    population = toolbox.population(n=100)
    start_time = time.perf_counter()
    toolbox.map(toolbox.evaluate, population)
    score_seconds = time.perf_counter() - start_time
    dn.evolve("linear", data, generations=20, progress=False)
    return [load_seconds, score_seconds, get_peak_megabytes()]


def call_in_new_process(function: Callable[..., list[float]], *arguments: Any) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure_npz(rows: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.npz")
        np.savez(
            path, x=np.random.default_rng(0).random((rows, 784), np.float32), y=np.arange(rows) % 10
        )
        return [rows, rows * 784 * 4 / 1e6, *call_in_new_process(load_and_score, path)]


def main() -> None:
    cases = {
        "linear": (784, 256, 100, "steady-state"),
        "10 x genes": (7840, 256, 100, "steady-state"),
        "100 x genes": (78400, 256, 100, "steady-state"),
        "10 x rows": (784, 2560, 100, "steady-state"),
        "10 x population": (784, 256, 1000, "steady-state"),
        "nsga2, population 200": (784, 256, 200, "nsga2"),
        "nsga2, population 2,000": (784, 256, 2000, "nsga2"),
        "head": (1024, 40_000, 100, "steady-state"),
    }
    header = ["case", "ms a generation", "peak MB", "MB beyond the imports"]
    print_table(
        header,
        ([name, *call_in_new_process(measure_generation, *case)] for name, case in cases.items()),
    )
    header = ["rows of 784 in an .npz", "data MB", "load, s", "score 100, s", "peak MB"]
    print_table(header, map(measure_npz, (60_000, 600_000)))


if __name__ == "__main__":
    main()
