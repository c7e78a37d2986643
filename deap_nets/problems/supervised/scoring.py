"""Score candidates on the rows of a data set, in blocks of genomes and tiles of rows."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from deap_nets.forward.candidate_weights import Parameters
from deap_nets.forward.network import Forward, Network
from deap_nets.genomes.candidates import (
    Candidates,
    PerturbationBatch,
    materialize_genomes,
    require_genome_size,
)
from deap_nets.genomes.conditioning import Rescaling
from deap_nets.genomes.individual import Array, Genes
from deap_nets.problems.base import Problem
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.problems.objectives import SOFTMAX_L2, Objective
from deap_nets.problems.supervised import compiled_linear
from deap_nets.problems.supervised.chunking import ChunkPlanner
from deap_nets.problems.supervised.objective_evaluator import ObjectiveEvaluator
from deap_nets.problems.supervised.sample_store import SampleStore
from deap_nets.problems.supervised.samples import Samples
from deap_nets.system.threads import map_in_threads

# Up to this many genes, copying a genome twice is faster than slicing it for each parameter.
MAX_SMALL_GENOME = 512


class DatasetScorer(Problem):
    """The scoring half of `SupervisedProblem`, whose constructor sets these attributes.

    Attributes:
        network: Runs the model for many genomes at once.
        sample_store: The training and validation rows.
        objective_evaluator: Computes the objectives from outputs.
        chunk_planner: Chooses the sizes of blocks and tiles.
        rescaling: Under conditioning, converts a regression's outputs to the targets' units.
        target_scale: Under conditioning, the largest standard deviation of a regression target.
    """

    network: Network
    sample_store: SampleStore
    objective_evaluator: ObjectiveEvaluator
    chunk_planner: ChunkPlanner
    rescaling: Rescaling | None = None
    target_scale = 1.0

    def get_first_batch(self, size: int | None, seed: int) -> Batch | None:
        return Batch(size, seed) if size and size < self.count_samples(None) else None

    def count_samples(self, batch: BatchSpec) -> int:
        return batch.size if isinstance(batch, Batch) else len(self.get_samples(batch).y)

    def get_samples(self, batch: BatchSpec) -> Samples:
        """Return a minibatch, the validation rows, or for None all training rows."""
        return self.sample_store.get_samples(batch)

    def split_blocks(self, candidates: Candidates, batch: BatchSpec, steps: int = 1) -> list[slice]:
        value_count, unshared_count = self.layout.size, None
        if isinstance(candidates, PerturbationBatch):
            unshared_count = self.layout.size
            if self.network.path == "stacked" and not self.noise.repair:
                # Only the noise is stored, and rank-one noise shares the first layer's product.
                value_count = sum(self.noise.sizes)
                first_weight = self.network.stages[0].evolving.get("weight")
                if first_weight in self.noise.rank_one_names:
                    unshared_count -= self.layout.shapes[first_weight].numel()
        return self.chunk_planner.plan_blocks(
            len(candidates), value_count, self.count_samples(batch), steps, unshared_count
        )

    def score(
        self,
        candidates: Candidates,
        batch: BatchSpec,
        objectives: Sequence[Objective] | None = None,
    ) -> Array:
        objectives = objectives or self.objectives
        if isinstance(batch, Batch) and self._can_use_compiled(len(candidates), batch, objectives):
            require_genome_size(genomes := materialize_genomes(candidates), self.layout.size)
            return compiled_linear.score_softmax_l2(genomes, self.get_samples(None), batch)
        parameters: Parameters
        if isinstance(candidates, PerturbationBatch) and not self.noise.repair:
            parameters = self.noise.parameters(candidates)
        else:
            candidates = materialize_genomes(candidates)
            parameters = self._stack_parameters(candidates)
        with torch.no_grad(), self.network.use_exact_kernels():
            scores = self._score_parameters(
                parameters,
                len(candidates),
                lambda: self.stack_genomes(materialize_genomes(candidates)),
                self.get_samples(batch),
                objectives,
            )
        return np.array([score.numpy(force=True) for score in scores], dtype=float).T

    def stack_genomes(self, genomes: Sequence[Genes]) -> Tensor:
        """Copy the genomes into the rows of a new matrix on the device."""
        require_genome_size(genomes, self.layout.size)
        return self._stack_arrays(genomes)

    def score_genes(
        self, genes: Tensor, samples: Samples, objectives: Sequence[Objective]
    ) -> list[Tensor]:
        """Return each objective's scores for a matrix of genomes. They are differentiable."""
        parameters = self.layout.unpack(genes)
        return self._score_parameters(parameters, len(genes), lambda: genes, samples, objectives)

    def compute_outputs(self, forward: Forward, x: Tensor) -> Tensor:
        """Return the outputs of `forward` for stored rows `x`, in the targets' units."""
        return self.rescale_outputs(forward(self.sample_store.inputs(x)))

    def rescale_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the evolving layers' outputs to the targets' units."""
        return self.rescaling.apply(outputs) if self.rescaling else outputs

    def _can_use_compiled(
        self, genome_count: int, batch: Batch, objectives: Sequence[Objective]
    ) -> bool:
        return (
            tuple(objectives) == (SOFTMAX_L2,)
            and genome_count * batch.size * self.layout.size <= compiled_linear.MAX_MULTIPLY_ADDS
            and self._is_plain_linear_classifier
        )

    @cached_property
    def _is_plain_linear_classifier(self) -> bool:
        return (
            self.objective_evaluator.link == "logits"
            and not self.sample_store.stem
            and compiled_linear.is_supported(self.network, self.get_samples(None))
        )

    def _score_parameters(
        self,
        parameters: Parameters,
        genome_count: int,
        get_genes: Callable[[], Tensor],
        samples: Samples,
        objectives: Sequence[Objective],
    ) -> list[Tensor]:
        forward = self.network.bind(parameters)
        tiles = self.chunk_planner.plan_tiles(genome_count, len(samples.y))
        # A stem may hold the user's own layers, which need not be thread-safe.
        is_concurrent = self.network.has_serial_kernels and not (
            torch.is_grad_enabled() or self.sample_store.stem
        )
        with map_in_threads(
            lambda rows: self.compute_outputs(forward, samples.x[rows]), tiles, is_concurrent
        ) as outputs:
            return self.objective_evaluator(
                objectives,
                zip(outputs, tiles, strict=True),
                samples.y,
                lambda: self.codec.decode(get_genes()),
            )

    def _stack_parameters(self, genomes: Sequence[Genes]) -> Parameters:
        """Stack each parameter separately. Slices of one matrix would need a second copy."""
        require_genome_size(genomes, self.layout.size)
        if self.layout.size <= MAX_SMALL_GENOME:
            unpacked = self.layout.unpack(self._stack_arrays(genomes))
            return {name: values.contiguous() for name, values in unpacked.items()}
        parameters: dict[str, Tensor] = {}
        for name, shape in self.layout.shapes.items():
            arrays = [genes[self.layout.slices[name]] for genes in genomes]
            parameters[name] = self._stack_arrays(arrays).view(-1, *shape)
        return parameters

    def _stack_arrays(self, arrays: Sequence[Genes]) -> Tensor:
        # Allocate in torch, which aligns its memory: the rounding of products depends on that.
        matrix = torch.empty(len(arrays), len(arrays[0]), dtype=torch.float32)
        np.concatenate(arrays, out=matrix.numpy().reshape(-1))
        return matrix.to(self.device)
