"""Named sets of options. Those of the blog and the paper follow their sources, unimproved."""

from typing import Any

Options = dict[str, Any]

_PAPER: Options = {
    "conditioning": False,
    "backbone": "cnn",
    "augmentation": "paper",
    "pretrain_epochs": 8,
    "generations": 100,
    "objectives": ["accuracy"],
}
_PAPER_POPULATION: Options = {
    **_PAPER,
    "population": 100,
    "bounds": (-1, 1),
    "init": "uniform",
    "batch_size": None,
}
_PAPER_GA: Options = {
    **_PAPER_POPULATION,
    "parents": "roulette",
    "crossover": "sbx",
    "crossover_probability": 0.9,
    "crossover_eta": 20,
    "mutation": "polynomial",
    "mutation_probability": 0.05,
    "mutation_eta": 20,
    "elites": 1,
}
_CIFAR: Options = {"backbone": "cnn", "augmentation": "shift", "pretrain_epochs": 16}
TUNED_MEMETIC: Options = {
    "algorithm": "memetic",
    "conditioning": False,
    "population": 10,
    "generations": 30,
    "objectives": ["accuracy"],
    "steps": 80,
    "refine_batch_size": 512,
    "lr": 0.001,
    "crossover": "uniform",
    "mutation_size": 0.005,
}

PRESETS: dict[str, Options] = {
    "blog": {
        "algorithm": "islands",
        "conditioning": False,
        "objectives": ["softmax-l2"],
        "generations": 100,
        "islands": 4,
        "population": 4,
        "local_epochs": 10,
        "meet": "champions",
        "batch_size": 16,
        "shared_start": 1 / 784,
        "parents": "truncation",
        "crossover": "none",
        "mutation": "masked",
        "mutation_size": 0.001,
        "mutation_probability": 0.01,
        "survival": "generational",
        "elites": 0,
        "log_every": 1,
    },
    "paper-adam": {**_PAPER, "algorithm": "adam", "lr": 0.001, "batch_size": 256},
    "paper-ga": {**_PAPER_GA, "algorithm": "steady-state"},
    "paper-memetic": {
        **_PAPER_GA,
        "algorithm": "memetic",
        "population": 50,
        "mutation_probability": 0.01,
        "passes": 5,
        "lr": 0.001,
        "refine_batch_size": 256,
    },
    "paper-nsga2": {
        **_PAPER_GA,
        "algorithm": "nsga2",
        "objectives": ["accuracy", "sum-of-squares"],
    },
    "paper-pso": {**_PAPER_POPULATION, "algorithm": "pso"},
    "cifar-memetic": {**_CIFAR, **TUNED_MEMETIC},
    "cifar-ga": {**_CIFAR, "algorithm": "ga", "time_limit": 60},
    "cifar-transfer": {**TUNED_MEMETIC, "backbone": "facebook/dinov2-small", "input_size": 112},
}


def default_data(preset: str | None) -> str:
    """Return the data set that a preset was made for."""
    return "digits" if preset not in PRESETS else "mnist" if preset == "blog" else "cifar10"
