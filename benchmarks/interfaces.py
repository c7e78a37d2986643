"""Seconds for each command, start-up included, beside a minimal script that does the same I/O."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import print_table

import deap_nets as dn

KERNELS = """
import time
from deap_nets import Individual
start_time = time.perf_counter()
from deap_nets.operators import cx_sbx, mut_polynomial
mut_polynomial(cx_sbx(Individual([0.0]), Individual([1.0]))[0])
print(time.perf_counter() - start_time)
"""
# The baselines: any such command has to import torch, and to read, write or draw.
READ = "import torch, pandas; table = pandas.read_csv('{}.csv')"
WRITE = READ + "; table.iloc[:, -3:].to_csv('floor.csv')"
DRAW = """
import torch
from matplotlib.figure import Figure
for _ in range(6):
    figure = Figure(layout="constrained")
    figure.add_subplot().plot([0, 1])
    figure.savefig("floor.png")
"""
COMMANDS = {
    "--help": "pass",
    "train --out digits{}": DRAW + "import sklearn.datasets",
    "train --data small.csv --no-figures --out small{}": READ.format("small"),
    "train --data large.csv --no-figures --out large{}": READ.format("large"),
    "resume small{} --no-figures": READ.format("small"),
    "predict small{} small.csv": WRITE.format("small"),
    "predict large{} large.csv": WRITE.format("large"),
    "plot digits{}": DRAW,
}
ROUNDS = 3


def measure_seconds(action: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def main() -> None:
    x = np.random.default_rng(0).normal(size=(500_000, 20)).round(4)
    y = (x[:, 0] > x[:, 1]).astype(int)
    with tempfile.TemporaryDirectory() as directory:

        def run_python(*arguments: str, **variables: str) -> str:
            command, environment = [sys.executable, *arguments], os.environ | variables
            return subprocess.check_output(command, cwd=directory, env=environment, text=True)

        table = pd.DataFrame(x).add_prefix("x").assign(label=y)
        table.to_csv(Path(directory, "large.csv"), index=False)
        table[:100].to_csv(Path(directory, "small.csv"), index=False)
        rows: list[list[Any]] = []
        for line, baseline in COMMANDS.items():
            pairs = [
                (["-m", "deap_nets", *line.format(n).split()], ["-c", baseline])
                for n in range(ROUNDS)
            ]
            times = [
                [measure_seconds(partial(run_python, *arguments)) for arguments in pair]
                for pair in pairs
            ]
            rows.append([f"deap-nets {line.format('')}", *np.median(times, axis=0).tolist()])
        for label in ("compile", "load the cached"):
            seconds = float(run_python("-c", KERNELS, NUMBA_CACHE_DIR=directory))
            rows.append([f"import numba and {label} kernels", seconds, ""])
    dn.EvolutionaryClassifier(generations=2).fit(x[:100], y[:100])
    for count in (100, 500_000):
        estimator = dn.EvolutionaryClassifier(random_state=0)
        seconds = measure_seconds(lambda e=estimator, n=count: e.fit(x[:n], y[:n]))
        run_seconds = estimator.result_.metrics["seconds"]
        rows.append(
            [f"estimator's fit on {count:,} rows, beside its last run", seconds, run_seconds]
        )
    print_table(["step", "seconds", "baseline"], rows)


if __name__ == "__main__":
    main()
