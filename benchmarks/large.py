"""The peak memory of short runs with a run directory. Name cases to measure only those.

Each case runs in a new process. The cases of SmolLM2 download it.
"""

import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from common import print_table

import deap_nets as dn

# A model, what it is trained on, and the options of `evolve`.
Case = tuple[Any, Any, dict[str, Any]]


def build_dataset_case(hidden: list[int], **options: Any) -> Case:
    """200 candidates of 10 million weights. Rows come in tiles, so a few are enough."""
    data = dn.load_data((torch.rand(2000, 784), torch.randint(10, (2000,))))
    return "mlp", data, {"hidden": hidden, "population": 200, "batch_size": 16} | options


def build_black_box_case(population: int) -> Case:
    """A model of 10 million weights, which is called for one candidate at a time."""
    box = dn.BlackBox(lambda model: model(torch.ones(1000)).mean())
    return torch.nn.Linear(1000, 10_000), box, {"population": population, "processes": 1}


def build_language_model_case(dtype: str) -> Case:
    """All weights of SmolLM2-135M, with 32 candidates."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    task = dn.TextGeneration(
        [f"{number} plus 2 is" for number in range(8)],
        lambda completion_ids: list(map(sum, completion_ids)),
        tokenizer=AutoTokenizer.from_pretrained(name),
        max_new_tokens=4,
    )
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype), task, {"parameters": ["*"]}


CASES: dict[str, Callable[[], Case]] = {
    "a wide first layer": partial(build_dataset_case, [12600]),
    "three wide layers": partial(build_dataset_case, [2048] * 3),
    "without conditioning": partial(build_dataset_case, [2048] * 3, conditioning=False),
    "with bounds": partial(build_dataset_case, [2048] * 3, bounds=(-1, 1)),
    "black box of 8": partial(build_black_box_case, 8),
    "black box of 64": partial(build_black_box_case, 64),
    "SmolLM2 in float32": partial(build_language_model_case, "float32"),
    "SmolLM2 in bfloat16": partial(build_language_model_case, "bfloat16"),
}


def measure_peak_gigabytes(name: str) -> float:
    """Return this process's peak after three generations, each validated and checkpointed."""
    model, data, options = CASES[name]()
    options |= {"algorithm": "es", "generations": 3, "log_every": 1, "checkpoint_every": 1e-3}
    with tempfile.TemporaryDirectory() as run_directory:
        dn.evolve(model, data, out=run_directory, progress=False, **options)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


if __name__ == "__main__":
    names = sys.argv[1:] or list(CASES)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        peaks = pool.map(measure_peak_gigabytes, names)
        print_table(["Case", "Peak, GB"], zip(names, peaks, strict=True))
