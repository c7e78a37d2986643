"""Kill every algorithm at random moments and resume it; then time checkpoints. POSIX only."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import workloads
from common import print_table

import deap_nets as dn
from deap_nets.algorithms import ALGORITHMS
from deap_nets.runs.run import Run

KILLS_PER_ALGORITHM, GENERATIONS = 2, 150


def get_weights_and_history(result: dn.Result) -> tuple[list[float], list[dict[str, float]]]:
    weights = torch.nn.utils.parameters_to_vector(result.model.parameters()).tolist()
    return weights, [{**row, "seconds": 0} for row in result.logbook]


def kill_and_resume(algorithm: str, kill_count: int, directory: Path) -> list[Any]:
    """Write a checkpoint after every generation, so that many kills interrupt a write."""
    options = {"algorithm": algorithm, "generations": GENERATIONS}
    options |= {"meet_every": 2, "processes": 1} if algorithm == "islands" else {}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = ["train", *flags, "--checkpoint-every=0", f"--out={directory}"]
    history, interrupted_writes = directory / "history.csv", 0
    for _ in range(kill_count):
        for partial_file in directory.glob(".*.partial"):
            partial_file.unlink()
        before = history.exists() and history.read_bytes()
        with subprocess.Popen([sys.executable, "-m", "deap_nets", *arguments]) as child:
            while not ((directory / "config.json").exists() and history.read_bytes() != before):
                if child.poll() is not None:
                    raise SystemExit(f"{algorithm} ended before it could be killed.")
                time.sleep(0.005)
            time.sleep(random.uniform(0, 0.15))
            child.kill()
        interrupted_writes += any(directory.glob(".*.partial"))
        arguments = ["resume", str(directory)]
    resumed = dn.resume(directory, checkpoint_every=60, progress=False)
    uninterrupted = dn.evolve("linear", dn.load_data(), progress=False, **options)
    return [
        algorithm,
        kill_count,
        interrupted_writes,
        get_weights_and_history(resumed) == get_weights_and_history(uninterrupted),
    ]


def measure_checkpoint_share(name: str, directory: Path) -> list[Any]:
    workload, durations, save = workloads.standard()[name], [], Run.save_checkpoint

    def save_and_time(run: Run) -> None:
        start_time = time.perf_counter()
        save(run)
        durations.append(time.perf_counter() - start_time)

    with mock.patch.object(Run, "save_checkpoint", save_and_time):
        options = {"time_limit": 25, "out": directory, **workloads.STEADY_STATE}
        seconds = dn.evolve(workload.model, workload.data, **options).metrics["seconds"]
    return [name, seconds, len(durations), 100 * sum(durations) / seconds]


def main() -> None:
    random.seed(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = (
            kill_and_resume(name, KILLS_PER_ALGORITHM, Path(temporary_directory, name))
            for name in ALGORITHMS
            if name != "map-elites"  # it needs measures, which a data set does not have
        )
        print_table(["algorithm", "kills", "during a write", "identical"], rows)
        header = ["workload", "seconds", "checkpoints", "% of the time"]
        print_table(header, [measure_checkpoint_share("mlp", Path(temporary_directory, "timed"))])


if __name__ == "__main__":
    main()
