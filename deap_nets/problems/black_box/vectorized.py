"""The problem that calls a user's function once for a whole block of candidates."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.forward.candidate_weights import Parameters
from deap_nets.forward.network import check_dtypes
from deap_nets.forward.population import PopulationModule
from deap_nets.genomes.candidates import Candidates, PerturbationBatch, materialize_genomes
from deap_nets.genomes.individual import Array, Genes
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.problems.black_box.problem import BlackBoxProblem, find_seed_parameter
from deap_nets.problems.objectives import Objective
from deap_nets.problems.simulation import Simulator
from deap_nets.system.randomness import preserve_generators, seed_all, seed_device
from deap_nets.system.signatures import get_signature

PROBE_COPIES = 8
# A call costs about as much for one candidate as for a generation. So by default a validation
# makes at most this many calls, and there are this many generations for each of them.
MAX_VALIDATION_CALLS, GENERATIONS_PER_VALIDATION_CALL = 4, 10


class VectorizedProblem(BlackBoxProblem):
    """Calls `function(model, candidate_count, seed)`, where `model` holds all of the candidates.

    Attributes:
        has_independent_copies: Whether copies of one candidate get different scores in a call, as
            when each row draws its own start. One call on copies then replaces many seeds.
    """

    kind = "vectorized black box"
    supports_device = True
    state_attributes = (*BlackBoxProblem.state_attributes, "has_independent_copies")

    def __init__(
        self,
        module: nn.Module,
        simulator: Simulator,
        function: Callable[..., Any],
        outputs: Sequence[Objective],
        config: Config,
    ) -> None:
        super().__init__(module, simulator, function, outputs, config)
        check_dtypes(self.module)
        self.seed_parameter = find_seed_parameter(function, skipped=2)
        self.is_noisy, self.has_independent_copies = bool(self.seed_parameter), False
        # torch's threads share a call among the cores, so other processes need to be asked for.
        self.uses_processes, self.worker_count = bool(config.processes), 1
        self._max_block_values = config.memory_budget * 1e6 / 8  # noise and parameters, in float32

    @property
    def validation_interval(self) -> int:
        call_count = 1 if self.has_independent_copies else self.count_samples("validation")
        return GENERATIONS_PER_VALIDATION_CALL * call_count

    def detect_noise(self) -> None:
        """Evaluate copies of one candidate, to see if the function draws or their scores differ."""
        copies = self._replicate(self.codec.sample(1, self.seed)[0], PROBE_COPIES)
        with preserve_generators() as were_used:
            scores = self._call_on_block(copies, seed=0)[:, 0]
            self.is_noisy |= were_used()
        self.has_independent_copies = not np.allclose(scores, scores[0], 1e-3, equal_nan=True)
        self.is_noisy |= self.has_independent_copies
        if self.is_noisy and self.kind == VectorizedProblem.kind:
            self.kind = "noisy vectorized black box"

    def count_samples(self, batch: BatchSpec) -> int:
        count = super().count_samples(batch)
        is_default = self.simulator.validation_seeds == Simulator.validation_seeds
        return self._limit_calls(count) if is_default and not isinstance(batch, Batch) else count

    def get_test_seeds(self) -> range:
        seeds = super().get_test_seeds()
        is_default = self.simulator.test_seeds == Simulator.test_seeds
        return range(self._limit_calls(len(seeds))) if is_default else seeds

    def split_blocks(self, candidates: Candidates, batch: BatchSpec, steps: int = 1) -> list[slice]:
        is_unbuilt = isinstance(candidates, PerturbationBatch) and not self.noise.repair
        count, values = len(candidates), sum(self.noise.sizes) if is_unbuilt else self.layout.size
        worker_blocks = len(super().split_blocks(candidates, batch))
        block_count = min(count, max(worker_blocks, ceil(count * values / self._max_block_values)))
        edges = (count * index // block_count for index in range(block_count + 1))
        return [slice(*pair) for pair in pairwise(edges)]

    def get_candidate_seeds(self, candidates: Candidates, batch: BatchSpec) -> Array:
        return np.array([self.get_seeds(batch)])  # a call has one seed, even for antithetic pairs

    def compute_mean_outputs(
        self, candidates: Candidates, seeds: Array, is_training: bool
    ) -> Array:
        call_seeds = seeds[0].tolist()
        if is_training or not self.has_independent_copies:
            return np.mean([self._call_seeded(candidates, seed) for seed in call_seeds], axis=0)
        genomes, copy_count = materialize_genomes(candidates), len(call_seeds)
        copies: Candidates = [genes for genes in genomes for _ in range(copy_count)]
        if len(genomes) == 1:
            copies = self._replicate(genomes[0], copy_count)
        rows = self._call_seeded(copies, call_seeds[0])
        return rows.reshape(len(genomes), copy_count, -1).mean(axis=1)

    def bind_candidates(self, candidates: Candidates) -> Any:
        """Return the module that the function gets. Perturbations stay on the device, unbuilt."""
        parameters: Parameters
        if isinstance(candidates, PerturbationBatch) and not self.noise.repair:
            parameters = self.noise.parameters(candidates)
        else:
            matrix = (
                candidates
                if isinstance(candidates, np.ndarray)
                else materialize_genomes(candidates)
            )
            parameters = self.layout.unpack(self.to_device(np.asarray(matrix)))
        return self._engine.bind(parameters)

    def _limit_calls(self, seed_count: int) -> int:
        return seed_count if self.has_independent_copies else min(seed_count, MAX_VALIDATION_CALLS)

    def _replicate(self, genes: Genes, count: int) -> PerturbationBatch:
        """Return copies of a genome that share its memory: perturbations with a step of zero."""
        mean = torch.from_numpy(genes).to(self.device)
        return PerturbationBatch(self.noise, mean, np.zeros(count, np.int64), np.zeros(count))

    def _call_seeded(self, candidates: Candidates, seed: int) -> Array:
        with preserve_generators(), seed_device(self.device, seed):
            seed_all(seed)
            return self._call_on_block(candidates, seed)

    @torch.no_grad()
    def _call_on_block(self, candidates: Candidates, seed: int) -> Array:
        count, keywords = (
            len(candidates),
            {self.seed_parameter: seed} if self.seed_parameter else {},
        )
        self.call_count += count
        answer = self.function(self.bind_candidates(candidates), count, **keywords)
        if (rows := self._parse_answer(answer, count)) is None:
            score_count = len(self.outputs) - len(self.measures)
            expected = f"({count},)" if score_count == 1 else f"({count}, {score_count})"
            if self.measures:
                expected += f" and measures of the shape ({count}, {len(self.measures)})"
            raise InputError(
                f"For {count} candidates, {self.simulator.name} must return scores of the shape "
                f"{expected}. It returned {_describe_shapes(answer):.120}."
            )
        return rows

    def _parse_answer(self, answer: Any, count: int) -> Array | None:
        """Return a row of `outputs` for each candidate, or None if the shapes are wrong."""
        widths = [len(self.outputs) - len(self.measures), len(self.measures)]
        try:
            parts = (
                [
                    _to_columns(part, count, width)
                    for part, width in zip(answer, widths, strict=True)
                ]
                if self.measures
                else [_to_columns(answer, count, widths[0])]
            )
        except TypeError, ValueError, RuntimeError:
            return None
        device = parts[0].device
        return torch.cat([part.to(device) for part in parts], 1).numpy(force=True).astype(float)

    @cached_property
    def _engine(self) -> PopulationModule:
        return PopulationModule(self.module, self.layout)


def require_vectorized_signature(function: Callable[..., Any]) -> None:
    """Raise `InputError` unless the function takes a model and the number of candidates."""
    parameters = get_signature(function).parameters
    kinds = [each.kind for name, each in parameters.items() if name != "seed"]
    if len(kinds) < 2 and not any(kind.name == "VAR_POSITIONAL" for kind in kinds):
        raise InputError(
            "With vectorized=True, the function is called as fn(model, candidate_count) or "
            f"fn(model, candidate_count, seed). It takes ({', '.join(parameters)})."
        )


def _to_columns(values: Any, count: int, width: int) -> Tensor:
    """Return a (count, width) tensor from such a matrix, or from a tuple of `width` vectors."""
    if isinstance(values, tuple) and width > 1:
        return torch.cat(
            [_to_columns(each, count, 1) for _, each in zip(range(width), values, strict=True)], 1
        )
    tensor = (
        values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float))
    )
    if tensor.shape != (count, width) and (width > 1 or tensor.shape != (count,)):
        raise ValueError
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).reshape(count, width)


def _describe_shapes(answer: Any) -> str:
    if isinstance(answer, tuple):
        return " and ".join(map(_describe_shapes, answer))
    if isinstance(answer, Mapping) or not hasattr(answer, "shape"):
        return repr(answer)
    return f"the shape {tuple(answer.shape)}"
