"""What black boxes and environments share: no data set, and a score for each model and seed."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import loky
import numpy as np
import torch
from torch import nn

from deap_nets.config import Config
from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.executors.base import Executor
from deap_nets.forward.copying import copy_evolving_part, copy_module
from deap_nets.genomes.candidates import (
    Candidates,
    PerturbationBatch,
    materialize_genomes,
    require_genome_size,
    select_candidates,
)
from deap_nets.genomes.codecs import choose_codec
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.layout import Layout
from deap_nets.problems.base import Problem
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.problems.objectives import BUILT_IN, Objective, WeightObjective
from deap_nets.system.devices import find_device, limit_torch_threads
from deap_nets.system.journal import Journal

# Test seeds count up from 0. These ranges keep the other seeds apart from them and each other.
VALIDATION_SEEDS, TRAINING_SEEDS = range(2**29, 2**30), range(2**30, 2**31)

# Validating once in this many generations takes about a tenth of a run with default settings.
NOISY_VALIDATION_INTERVAL = 5


@dataclass(eq=False, kw_only=True)
class Simulator(ABC):
    """What a user passes in place of a data set."""

    # The name of the public class, which a run directory records.
    kind: ClassVar[str]

    validation_seeds: int = 16
    test_seeds: int = 20
    # The lowest and highest value of each measure, for quality diversity.
    measure_ranges: Sequence[tuple[float, float]] = ()

    def __post_init__(self) -> None:
        for name in ("validation_seeds", "test_seeds"):
            if not isinstance(count := getattr(self, name), int) or count < 1:
                raise InputError(f"{name} must be a whole number of at least 1, got {count!r}.")
        self.measure_ranges = _validate_ranges(self.measure_ranges)

    @property
    @abstractmethod
    def name(self) -> str:
        """The name in a run's summary."""

    @property
    def source(self) -> dict[str, Any] | None:
        """JSON from which it can be created again, or None if it contains the user's code."""
        return None

    @property
    @abstractmethod
    def output_names(self) -> list[str]:
        """The names of the scores that it optimises."""

    def is_trained_model(self, model: nn.Module | str) -> bool:
        """Tell whether a model of this class is known to be trained, without evaluating it."""
        # A PEFT adapter starts at zero, so that the pretrained outputs are unchanged.
        return hasattr(model, "peft_config")

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a description of its inputs and outputs, which a resumed run must match."""

    @abstractmethod
    def create_problem(self, model: nn.Module | str, config: Config) -> SimulationProblem:
        """Return the problem of evolving this model."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What a simulation needs to know about the run that uses it."""

    executor: Executor
    worker_count: int | None
    # Whether old candidates are evaluated again, so that their genes have to keep their meaning.
    keeps_candidates: bool
    population: int
    evaluations: int | None
    generations: int | None = None
    # Where finished evaluations are recorded, if the run has a directory.
    journal: Journal | None


class SimulationProblem(Problem):
    """Scores a candidate by its mean over a batch's seeds, which all compared candidates share.

    A score never depends on the other candidates in its block, so each worker gets one block.
    """

    is_stationary = False
    uses_processes = True
    layout_class: ClassVar[type[Layout]] = Layout
    # Whether the simulator can run on the GPU that the option `device` names.
    supports_device = False

    def __init__(
        self,
        module: nn.Module,
        simulator: Simulator,
        outputs: Sequence[Objective],
        config: Config,
    ) -> None:
        """Copy the module. `outputs` describes the scores that `simulate` returns first."""
        if not isinstance(module, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, got {type(module).__name__}.")
        if config.backbone or config.preset:
            option = "backbone" if config.backbone else "preset"
            raise InputError(f"A {option} is for a data set, and {simulator.name} has none.")
        if config.device != "cpu" and not self.supports_device:
            raise InputError(
                f"{simulator.name} runs on the CPU unless vectorized. Leave device out."
            )
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("The model's lazy layers have no size yet. Call it once beforehand.")
        self.simulator, self.seed, self.device = simulator, config.seed, find_device(config.device)
        self.measure_ranges = simulator.measure_ranges
        names = (f"measure_{index + 1}" for index in range(len(self.measure_ranges)))
        self.measures = tuple(Objective(np.add, name=name) for name in names)
        self.outputs = (*outputs, *self.measures)
        self.module = copy_evolving_part(module, config.parameters).to(self.device).eval()
        self.layout = self.layout_class(self.module, config.parameters)
        self.codec = choose_codec(self.layout, self.module, config)
        self.objectives = self.reported = self._choose_objectives(config.objectives)
        self.is_noisy = True
        self.validation_seed_count = simulator.validation_seeds
        self.test_seed_count = simulator.test_seeds
        self.worker_count: int = loky.cpu_count()
        self._context: RunContext | None = None

    @abstractmethod
    def simulate(self, candidates: Candidates, seeds: Array, is_training: bool) -> Array:
        """Return a row of `outputs` for each candidate, with the seed of the same index."""

    def start(self, context: RunContext) -> None:
        """Join a run, whose workers then also share the validation and test seeds."""
        self._context = context

    def close(self) -> None:
        self._context = None

    def detect_noise(self) -> None:
        """Set `is_noisy`, if that takes evaluations."""

    @property
    def validation_interval(self) -> int | None:
        return NOISY_VALIDATION_INTERVAL if self.is_noisy else None

    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        """Return the keys of config.json that rebuild what surrounds the model's network."""
        return {}

    def get_first_batch(self, size: int | None, seed: int) -> Batch | None:
        return Batch(size or 1, seed) if self.is_noisy else None

    def count_samples(self, batch: BatchSpec) -> int:
        if not self.is_noisy:
            return 1
        return batch.size if isinstance(batch, Batch) else self.validation_seed_count

    def count_report_samples(self) -> int:
        return 2 * self.count_samples("validation") + len(self.get_test_seeds())

    def get_seeds(self, batch: BatchSpec) -> list[int]:
        """Return the seeds of a batch. For None, they are a fixed sample of the training seeds."""
        if not self.is_noisy:
            return [0]
        stream = f"{batch.seed} {batch.number}" if isinstance(batch, Batch) else str(self.seed)
        choices = VALIDATION_SEEDS if batch == "validation" else TRAINING_SEEDS
        return random.Random(stream).sample(choices, self.count_samples(batch))

    def get_candidate_seeds(self, candidates: Candidates, batch: BatchSpec) -> Array:
        """Return a row of seeds for each candidate. The rows differ only between separate pairs."""
        seeds = np.tile(self.get_seeds(batch), (len(candidates), 1))
        if isinstance(candidates, PerturbationBatch) and isinstance(batch, Batch):
            offsets = candidates.seeds[:, None] * candidates.compares_only_pairs
            return (seeds + offsets) % len(TRAINING_SEEDS) + TRAINING_SEEDS.start
        return seeds

    def split_blocks(self, candidates: Candidates, batch: BatchSpec, steps: int = 1) -> list[slice]:
        return self._split_among_workers(len(candidates))

    def score(
        self,
        candidates: Candidates,
        batch: BatchSpec,
        objectives: Sequence[Objective] | None = None,
    ) -> Array:
        if not isinstance(candidates, PerturbationBatch):
            require_genome_size(candidates, self.layout.size)
        seeds = self.get_candidate_seeds(candidates, batch)
        means = self.compute_mean_outputs(candidates, seeds, isinstance(batch, Batch))
        return self.select_columns(candidates, means, objectives or self.objectives)

    def to_model(self, weights: Genes) -> nn.Module:
        model = copy_module(self.module).cpu()
        self.layout.write(model, torch.from_numpy(weights))
        return model

    def report(self, model: nn.Module) -> tuple[dict[str, float], dict[str, Array]]:
        genomes = [self.layout.read(model.get_submodule(self.network_path)).numpy()]
        scores = {
            "train": self.score_in_blocks(genomes, None, self.objectives),
            "validation": self.score_in_blocks(genomes, "validation", self.objectives),
            "test": self.select_columns(
                genomes, self.test(model, self.get_test_seeds()), self.objectives
            ),
        }
        metrics = {
            f"{split}_{objective.name}": float(value)
            for split, (row,) in scores.items()
            for objective, value in zip(self.objectives, row, strict=True)
        }
        return metrics, {}

    def test(self, model: nn.Module, seeds: Sequence[int]) -> Array:
        """Return a model's mean `outputs` on the test seeds, as one row."""
        genomes = [self.layout.read(model).numpy()]
        return self.compute_mean_outputs(genomes, np.array([seeds]), is_training=False)

    def distribute(self, task: Callable[..., Array], *sequences: Any, extra: Any) -> Array:
        """Return `task(self, *sequences, extra)`, with the sequences split among the workers."""
        if self._context is None:
            return task(self, *sequences, extra)
        parts = self._split_among_workers(len(sequences[0]))
        jobs = [(*(sequence[part] for sequence in sequences), extra) for part in parts]
        return np.concatenate(self.run(self._context.executor, task, jobs))

    def get_test_seeds(self) -> range:
        """Return the seeds of the final test."""
        return range(self.test_seed_count if self.is_noisy else 1)

    def _split_among_workers(self, count: int) -> list[slice]:
        part_count = min(count, (self._context and self._context.worker_count) or self.worker_count)
        edges = (count * index // part_count for index in range(part_count + 1))
        return [slice(*pair) for pair in pairwise(edges)]

    def compute_mean_outputs(
        self, candidates: Candidates, seeds: Array, is_training: bool
    ) -> Array:
        """Return each candidate's mean `outputs` over its row of the matrix of seeds."""
        candidate_count, seed_count = seeds.shape
        if seed_count > 1:
            indices = np.arange(candidate_count).repeat(seed_count).tolist()
            candidates = select_candidates(candidates, indices)
        # Training is already split into blocks. Validation has few candidates and many seeds.
        if is_training or seed_count == 1:
            rows = _simulate(self, candidates, seeds.ravel(), is_training)
        else:
            rows = self.distribute(_simulate, candidates, seeds.ravel(), extra=False)
        return rows.reshape(candidate_count, seed_count, -1).mean(axis=1)

    def select_columns(
        self, candidates: Candidates, means: Array, objectives: Sequence[Objective]
    ) -> Array:
        """Return a column for each objective: one of the `outputs`, or a score of the weights."""
        names = [output.name for output in self.outputs]
        columns = [
            objective.fn(torch.from_numpy(np.array(materialize_genomes(candidates))), None).numpy()
            if isinstance(objective, WeightObjective)
            else means[:, names.index(objective.name)]
            for objective in objectives
        ]
        return np.array(columns, float).T

    def _choose_objectives(self, names: Sequence[Any] | None) -> tuple[Objective, ...]:
        own = {output.name: output for output in self.outputs if output not in self.measures}
        known = {
            name: each for name, each in BUILT_IN.items() if isinstance(each, WeightObjective)
        } | own
        for name in names or ():
            if not isinstance(name, str):
                raise InputError("An Objective needs a data set. Put its score into a BlackBox.")
            if name not in known:
                raise build_unknown_name_error("objective", name, known)
        return tuple(known[name] for name in dict.fromkeys(names or own))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_context": None}


def _validate_ranges(ranges: Any) -> list[tuple[float, float]]:
    try:
        pairs = [(float(low), float(up)) for low, up in (() if ranges is None else ranges)]
        if all(-np.inf < low < up < np.inf for low, up in pairs):
            return pairs
    except TypeError, ValueError:
        pass
    raise InputError(f"measure_ranges needs a finite (low, up) for each measure, got {ranges!r}.")


def _simulate(problem: SimulationProblem, *job: Any) -> Array:
    with limit_torch_threads(1):  # so that every process computes the same bits
        return problem.simulate(*job)
