"""Estimate the gradient of a data set's objective from per-row scores of perturbed units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import ceil
from operator import add
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from deap_nets.forward.units import ForwardTrace, Layer, UnitNetwork
from deap_nets.genomes.directions import HadamardDirections
from deap_nets.problems.batches import BatchSpec
from deap_nets.problems.objectives import ACCURACY, LOSS
from deap_nets.problems.per_sample import GradientEstimate, UnitPerturbations
from deap_nets.problems.supervised import noise_scales
from deap_nets.problems.supervised.groups import (
    PerturbationGroup,
    compute_row_scores,
    compute_unit_scales,
    create_groups,
)
from deap_nets.problems.supervised.noise_scales import GroupNoise
from deap_nets.problems.supervised.samples import Samples

if TYPE_CHECKING:
    from deap_nets.executors.base import Executor
    from deap_nets.problems.supervised.scoring import DatasetScorer

# Doubling small noise doubles its effect on a smooth score. At a discontinuity, the relative
# error of that prediction is about 0.7. A group counts as nonsmooth from this error on.
NONSMOOTH_THRESHOLD = 0.3
PROBE_ROWS, PROBE_DIRECTIONS = 5, 8
# Accuracy gives no gradient for a row that is far on the wrong side of the decision boundary. So
# cross-entropy is its surrogate for this fraction of the budget, and the rest fine-tunes accuracy.
SURROGATE_FRACTION = 0.5
# For any other nonsmooth objective: the largest change of an output's mean in one generation, in
# standard deviations of that output over the rows.
MAX_OUTPUT_SHIFT = 0.05
# A batch is scored in blocks of this many rows, and each block is one job for a worker.
CPU_BLOCK_ROWS, GPU_BLOCK_ROWS = 256, 4096
# Candidates are scored in tiles of about this many values, so that they fit the processor's cache.
CPU_TILE_SIZE, GPU_TILE_SIZE = 2**20, 2**25
# A range of the rows of a batch.
RowBlock = tuple[BatchSpec, slice]

_unit_networks: WeakKeyDictionary[DatasetScorer, UnitNetwork] = WeakKeyDictionary()


@dataclass
class BlockEstimate:
    """The result for one block of rows. The results of several blocks are combined with `+`."""

    gradient: Tensor
    # The sum of the mean's scores over the rows.
    score_sum: Tensor
    # For each group, the largest fraction of perturbations that changed a score in any block.
    response_rates: Tensor

    def __add__(self, other: BlockEstimate) -> BlockEstimate:
        return BlockEstimate(
            self.gradient + other.gradient,
            self.score_sum + other.score_sum,
            self.response_rates.maximum(other.response_rates),
        )


@dataclass
class NodeGradientEstimator:
    """The `GradientEstimator` of a supervised problem."""

    problem: DatasetScorer

    def get_gene_scales(self) -> Tensor:
        """Return the unit of each gene's learning rate."""
        return get_unit_network(self.problem).gene_scales

    def estimate_gradient(
        self, candidates: UnitPerturbations, batch: BatchSpec, executor: Executor
    ) -> GradientEstimate:
        """Score `candidates` on each row of `batch`, and derive the gradient at their mean."""
        problem, network = self.problem, get_unit_network(self.problem)
        mean, seed, blocks = candidates.mean, candidates.seed, self._split_batch(batch)
        is_nonsmooth = candidates.is_nonsmooth
        # A checkpoint of an earlier version may describe other groups.
        group_count = len(network.layers) + bool(network.uncovered_names)
        if is_nonsmooth is None or len(is_nonsmooth) != group_count:
            is_nonsmooth = detect_nonsmooth_groups(problem, mean, blocks[0], seed)
        candidates = replace(candidates, is_nonsmooth=is_nonsmooth)
        group_noise = noise_scales.choose_group_noise(network, candidates, is_nonsmooth)
        is_accuracy = problem.objectives[0] is ACCURACY
        if uses_surrogate := is_accuracy and candidates.training_progress < SURROGATE_FRACTION:
            group_noise = [
                noise._replace(min_scale=candidates.mean.new_zeros(()), centres_rows=False)
                for noise in group_noise
            ]
        jobs = [(mean, block, group_noise, seed, uses_surrogate) for block in blocks]
        candidate_count = 1 + sum(noise.candidate_count for noise in group_noise)
        total = reduce(add, executor.run(problem, estimate_block, jobs))
        return GradientEstimate(
            gradient=total.gradient,
            scores=(total.score_sum / problem.count_samples(batch)).expand(candidate_count),
            is_fine_tuning=is_accuracy and not uses_surrogate,
            is_nonsmooth=is_nonsmooth,
            min_noise_scales=noise_scales.adapt_min_scales(group_noise, total.response_rates),
        )

    def correct_output_bias(
        self, genes: Tensor, candidates: UnitPerturbations, batch: BatchSpec
    ) -> Tensor:
        """Return `genes` with an output bias that limits the change of the outputs' mean.

        If the objective is piecewise constant, one step can shift all outputs to where no
        perturbation changes a score, and the model then predicts the most common class for good.
        """
        problem, network = self.problem, get_unit_network(self.problem)
        is_nonsmooth = noise_scales.has_nonsmooth_objective(network, candidates)
        if not is_nonsmooth or problem.objectives[0] is ACCURACY:
            return genes
        block = self._split_batch(batch)[0]
        with torch.no_grad(), problem.network.use_exact_kernels():
            trace, _ = _trace_block(problem, genes, block)
            if not trace.calls or id((call := trace.calls[-1]).bias) not in network.covered_ids:
                return genes
            excess = _compute_output_moments(trace)[0]
            if not noise_scales.is_exploring(network, candidates):
                previous_trace, _ = _trace_block(problem, candidates.mean, block)
                previous_mean, deviation = _compute_output_moments(previous_trace)
                shift, limit = excess - previous_mean, MAX_OUTPUT_SHIFT * deviation
                excess = shift - shift.clamp(-limit, limit)
        genes = genes.clone()
        problem.layout.unpack(genes)[network.names_by_id[id(call.bias)]].sub_(excess)
        return genes

    def _split_batch(self, batch: BatchSpec) -> list[RowBlock]:
        row_count = self.problem.count_samples(batch)
        size = CPU_BLOCK_ROWS if self.problem.device.type == "cpu" else GPU_BLOCK_ROWS
        size = row_count if self.problem.network.mixes_rows else size
        return [(batch, slice(start, start + size)) for start in range(0, row_count, size)]


def get_unit_network(problem: DatasetScorer) -> UnitNetwork:
    """Return this process's `UnitNetwork` for `problem`, which is created on first use."""
    if problem not in _unit_networks:
        inputs = problem.get_samples(None).x
        with torch.no_grad(), problem.network.use_exact_kernels():
            sample = inputs[torch.arange(PROBE_ROWS) * len(inputs) // PROBE_ROWS]
            _unit_networks[problem] = UnitNetwork(
                problem.network, problem.sample_store.stem(sample)
            )
    return _unit_networks[problem]


def detect_nonsmooth_groups(
    problem: DatasetScorer, mean: Tensor, block: RowBlock, seed: int
) -> list[bool]:
    """Return for each group whether the score is discontinuous or constant near `mean`."""
    generator = torch.Generator(problem.device).manual_seed(seed)
    network = get_unit_network(problem)

    def is_nonsmooth(group: PerturbationGroup, position_count: int) -> bool:
        direction_count = ceil(PROBE_DIRECTIONS / position_count)
        identity = torch.eye(direction_count, device=problem.device)
        coefficients = torch.cat([identity * factor for factor in (1, -1, 2, -2)])
        scales = noise_scales.FINITE_DIFFERENCE_SIGMA * group.compute_scales()
        directions = HadamardDirections(len(scales), direction_count, generator)
        scores = _score_candidates(group, directions, coefficients, scales)
        plus, minus, double_plus, double_minus = scores.cpu().double().chunk(4)
        expected = 2 * _zero_nonfinite(plus - minus)
        error = _zero_nonfinite(double_plus - double_minus) - expected
        return not error.norm() < NONSMOOTH_THRESHOLD * expected.norm()

    with torch.no_grad(), problem.network.use_exact_kernels():
        trace, samples = _trace_block(problem, mean, block)
        groups = create_groups(problem, problem.objectives[0], network, trace, samples, {})
        position_counts = [1] * bool(network.uncovered_names)
        position_counts += [layer.position_count for layer in network.layers]
        return list(map(is_nonsmooth, groups, position_counts, strict=True))


def estimate_block(
    problem: DatasetScorer,
    mean: Tensor,
    block: RowBlock,
    group_noise: Sequence[GroupNoise],
    seed: int,
    uses_surrogate: bool = False,
) -> BlockEstimate:
    """Score `mean` and its perturbations on a block of rows, and derive the gradient.

    With `uses_surrogate`, the gradient is that of the negative cross-entropy.
    """
    objective = problem.objectives[0]
    network, gradient = get_unit_network(problem), torch.zeros_like(mean)
    generator = torch.Generator(problem.device).manual_seed(seed)
    with torch.no_grad(), problem.network.use_exact_kernels():
        trace, samples = _trace_block(problem, mean, block)
        score_sum = compute_row_scores(problem, objective, trace.outputs[None], samples).sum()
        response_rates = []
        trace = _trace_with_noise(network, trace, group_noise, generator)
        row_signs = _draw_row_signs(network, trace, group_noise, generator)
        groups = create_groups(
            problem, LOSS if uses_surrogate else objective, network, trace, samples, row_signs
        )
        for group, noise in zip(groups, group_noise, strict=True):
            scales, count = (
                noise.compute_noise_scales(group.compute_scales()),
                noise.direction_count,
            )
            directions = HadamardDirections(len(scales), count, generator)
            coefficients = noise.create_coefficients(mean.device)
            scores = _score_candidates(group, directions, coefficients, scales)
            differences = _zero_nonfinite(scores[:count] - scores[count:]).to(scales)
            response_rates.append(differences.count_nonzero() / differences.numel())
            if noise.centres_rows and differences.shape[1] > 1:
                differences -= differences.mean(dim=1, keepdim=True)
            divisor = scales * count * (2 if noise.is_nonsmooth else 1)
            value_gradient = directions.combine(differences.T).div_(divisor)
            group.accumulate_gradient(gradient, _zero_nonfinite(value_gradient))
    batch_weight = _compute_mean_row_weight(problem, problem.get_samples(block[0]))
    block_weight = _compute_mean_row_weight(problem, samples) / (batch_weight or 1)
    return BlockEstimate(
        _zero_nonfinite(gradient).mul_(-block_weight if uses_surrogate else block_weight),
        score_sum * block_weight,
        torch.stack(response_rates),
    )


def _trace_block(
    problem: DatasetScorer, genes: Tensor, block: RowBlock
) -> tuple[ForwardTrace, Samples]:
    """Load `genes` into the unit network, and return its trace on a block with the block's rows."""
    network, (batch, rows) = get_unit_network(problem), block
    samples = problem.get_samples(batch)
    samples = samples._replace(x=samples.x[rows], y=samples.y[rows])
    network.genes.copy_(genes)
    return network.trace_forward(problem.sample_store.inputs(samples.x)), samples


def _compute_output_moments(trace: ForwardTrace) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of each output channel of the last call."""
    call, activations = trace.calls[-1], trace.activations[-1]
    channels = call.to_channel_matrix(activations)
    return channels.mean(dim=0), compute_unit_scales(channels)


def _compute_mean_row_weight(problem: DatasetScorer, samples: Samples) -> float:
    return problem.objective_evaluator.compute_divisor(problem.objectives[0], samples.y) / len(
        samples.y
    )


def _trace_with_noise(
    network: UnitNetwork,
    trace: ForwardTrace,
    group_noise: Sequence[GroupNoise],
    generator: torch.Generator,
) -> ForwardTrace:
    """Repeat `trace` with noise on the nonsmooth layers, so that all groups share one smoothing."""

    def sample_noise(noise: GroupNoise, activations: Tensor) -> Tensor:
        normal = torch.empty_like(activations).normal_(generator=generator)
        return normal.mul_(noise.compute_noise_scales(compute_unit_scales(activations)))

    pairs = zip(network.layers, group_noise[bool(network.uncovered_names) :], strict=True)
    samplers = {layer: partial(sample_noise, noise) for layer, noise in pairs if noise.is_nonsmooth}
    return network.trace_forward(trace.inputs, samplers) if samplers else trace


def _draw_row_signs(
    network: UnitNetwork,
    trace: ForwardTrace,
    group_noise: Sequence[GroupNoise],
    generator: torch.Generator,
) -> dict[Layer, Tensor]:
    """Return random (rows, units) signs for the smooth layers that are applied to sequences.

    These layers have far fewer directions than units. If all rows shared them, the batch's
    gradient would be projected onto so few directions. With signs, the rows' errors cancel.
    """

    def draw_signs(layer: Layer) -> Tensor:
        signs = trace.outputs.new_empty(len(trace.inputs), sum(layer.count_units_per_call(trace)))
        return signs.random_(2, generator=generator).mul_(2).sub_(1)

    pairs = zip(network.layers, group_noise[bool(network.uncovered_names) :], strict=True)
    return {
        layer: draw_signs(layer)
        for layer, noise in pairs
        if layer.position_count > 1 and not noise.is_nonsmooth
    }


def _score_candidates(
    group: PerturbationGroup, directions: HadamardDirections, coefficients: Tensor, scales: Tensor
) -> Tensor:
    """Score one candidate for each row of the (candidates, directions) `coefficients`."""
    tile_size = CPU_TILE_SIZE if scales.is_cpu else GPU_TILE_SIZE
    tile_count = ceil(len(coefficients) * group.count_values_per_candidate() / tile_size)
    tiles = coefficients.tensor_split(min(tile_count, len(coefficients)))
    return torch.cat([group.compute_scores(directions.combine(t).mul_(scales)) for t in tiles])


def _zero_nonfinite(values: Tensor) -> Tensor:
    """Replace NaN and infinity by zero in place, so that a failed evaluation has no influence."""
    return values.nan_to_num_(0, 0, 0)
