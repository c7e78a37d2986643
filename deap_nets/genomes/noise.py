"""The perturbation that a seed stands for, scaled for each layer.

A large matrix gets rank-one noise: the outer product of random signs and a random vector (Sarkar
et al., arXiv 2511.16652). Such a candidate is evaluated without building its weights, and a sum of
these perturbations still has full rank.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deap_nets.genomes.candidates import PerturbationBatch
from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.conditioning import compute_column_relevance
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.layout import get_owner, has_transposed_weight
from deap_nets.genomes.seeded_noise import draw_noise

# In a smaller matrix, rank-one noise saves no time and makes the candidates too similar.
MIN_RANK_ONE_ROWS, MIN_RANK_ONE_SIZE = 4, 1024
# The most random numbers that an update of the mean holds at a time.
MAX_CHUNK_VALUES = 2**22
# Where the layout gives a matrix's typical input, this share of the noise's variance stays random,
# so that a sum of perturbations still has full rank.
RANDOM_INPUT_SHARE = 0.2
_MATRIX_LAYERS = (nn.Linear, nn.Embedding, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


class RankOne(NamedTuple):
    """For candidate `i`, the matrix `mean + outer(left[i], right[right_indices[i]])`."""

    mean: Tensor
    left: Tensor
    # Antithetic candidates share a row, and therefore its product with the inputs.
    right: Tensor
    right_indices: Tensor


def to_dense(weights: Tensor | RankOne) -> Tensor:
    """Return a parameter of all candidates as one tensor."""
    if isinstance(weights, RankOne):
        mean, left, right, right_indices = weights
        return torch.addcmul(mean, left[:, :, None], right[right_indices][:, None, :])
    return weights


def write_candidate(
    module: nn.Module, parameters: Mapping[str, Tensor | RankOne], index: int
) -> None:
    """Overwrite the module's weights with those of one candidate.

    Args:
        module: A working copy of the module, of any floating-point type.
        parameters: The result of `Noise.parameters` or `Layout.unpack` for a block of candidates.
        index: The index of the candidate in that block.
    """
    for name, value in parameters.items():
        target = module.get_parameter(name).detach()
        if isinstance(value, RankOne):
            right = value.right[value.right_indices[index, None]]
            torch.addcmul(value.mean, value.left[index, :, None], right, out=target)
        else:
            target.copy_(value[index])


class Noise:
    """Builds perturbations of a mean on a device. Its pickle is small, so it is sent with them.

    A mean is a float32 vector of genes: a tensor on `device`, or an array.

    Attributes:
        repair: Makes perturbed genomes valid, or None if they always are.
        rank_one_names: The names of the matrices that get rank-one noise.
        sizes: The random numbers that a candidate takes for each parameter.
    """

    def __init__(self, codec: Codec, device: torch.device) -> None:
        layout = codec.layout
        self.device, self.layout, self.scales = device, layout, layout.compute_scales()
        self.whitened_weight_names = codec.whitened_weight_names
        owners = {name: get_owner(codec.module, name) for name in layout.shapes}
        # An embedding's padding row gets no noise, so it needs no repair.
        self.padding_rows = {
            name: owner.padding_idx
            for name, owner in owners.items()
            if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.padding_idx is not None
        }
        self.repair = None if self.padding_rows and not codec.bounds else codec.repair
        self.rank_one_names = {
            name
            for name, shape in layout.shapes.items()
            if (isinstance(owners[name], _MATRIX_LAYERS) or has_transposed_weight(owners[name]))
            and len(shape) == 2
            and shape[0] >= MIN_RANK_ONE_ROWS
            and shape.numel() >= MIN_RANK_ONE_SIZE
        }
        # The index of the factor that multiplies a matrix's input, and that input's typical value.
        self.input_directions = {
            name: (int(not has_transposed_weight(owners[name])), direction.to(device))
            for name, direction in layout.get_input_directions().items()
            if name in self.rank_one_names
        }
        self.sizes = [
            sum(shape) if name in self.rank_one_names else shape.numel()
            for name, shape in layout.shapes.items()
        ]
        # The last mean that was an array, which must not be modified, and its copy on the device.
        self._device_cache: tuple[Genes, Tensor] | None = None

    def parameters(self, batch: PerturbationBatch) -> dict[str, Tensor | RankOne]:
        """Return each parameter of all candidates in `batch`, before any repair."""
        means = self.layout.unpack(self._copy_to_device(batch.mean))
        seeds, inverse = np.unique(batch.seeds, return_inverse=True)
        indices, steps = torch.from_numpy(inverse).to(self.device), self._to_column(batch.steps)
        parameters: dict[str, Tensor | RankOne] = {}
        for name, (noise, *right) in self._draw(seeds, self._compute_column_scales(means)).items():
            change = noise.index_select(0, indices).mul_(steps)
            if right:
                parameters[name] = RankOne(means[name], change, right[0], indices)
            else:
                parameters[name] = change.view(-1, *means[name].shape).add_(means[name])
        return parameters

    def build_genomes(self, batch: PerturbationBatch) -> Tensor:
        """Return the repaired genes on the device, with a row for each candidate in `batch`."""
        genomes = torch.empty(len(batch), self.layout.size, device=self.device)
        targets = self.layout.unpack(genomes)
        for name, value in self.parameters(batch).items():
            if isinstance(value, RankOne):
                right = value.right[value.right_indices][:, None, :]
                torch.addcmul(value.mean, value.left[:, :, None], right, out=targets[name])
            else:
                targets[name].copy_(value)
        return self._repair_genes(genomes)

    def build_genome_array(self, batch: PerturbationBatch) -> Genes:
        """Return `build_genomes` as an array."""
        return self.build_genomes(batch).numpy(force=True)

    def move_mean[Mean: (Genes, Tensor)](
        self, mean: Mean, seeds: Array, steps: Array | Tensor, mean_factor: float = 1.0
    ) -> Mean:
        """Return `mean_factor * mean + sum(steps[i] * noise(seeds[i]))`, repaired.

        The result is a tensor on the device if `mean` is a tensor, and otherwise an array.
        """
        previous = self._copy_to_device(mean)
        genes = previous * mean_factor
        for name, row in self.padding_rows.items():
            self.layout.unpack(genes)[name][row] = self.layout.unpack(previous)[name][row]
        self.accumulate_noise(genes, previous, seeds, steps)
        genes = self._repair_genes(genes)
        if isinstance(mean, Tensor):
            return genes
        array = genes.numpy(force=True)
        self._device_cache = array, genes
        return array

    def accumulate_noise(
        self, total: Tensor, mean: Tensor, seeds: Array, steps: Array | Tensor
    ) -> None:
        """Add `sum(steps[i] * noise(seeds[i]))` to `total` in place, without repair.

        `mean` is the point that the noise was drawn around. It may be `total` itself.
        """
        targets, column = self.layout.unpack(total), self._to_column(steps)
        column_scales = self._compute_column_scales(self.layout.unpack(mean))
        chunk_size = max(1, MAX_CHUNK_VALUES // sum(self.sizes))
        for start in range(0, len(seeds), chunk_size):
            chunk = slice(start, start + chunk_size)
            for name, (noise, *right) in self._draw(seeds[chunk], column_scales).items():
                if right:
                    targets[name].addmm_((noise * column[chunk]).T, right[0])
                else:
                    targets[name].view(-1).add_((noise * column[chunk]).sum(dim=0))

    def _copy_to_device(self, mean: Genes | Tensor) -> Tensor:
        if isinstance(mean, Tensor):
            return mean.to(self.device)
        cache = self._device_cache
        if cache is None or cache[0] is not mean:
            cache = self._device_cache = mean, torch.from_numpy(mean).to(self.device)
        return cache[1]

    def _compute_column_scales(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name in self.whitened_weight_names if name in means]
        return {name: compute_column_relevance(means[name]).sqrt() for name in names}

    def _draw(self, seeds: Array, column_scales: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        """Return each parameter's noise with a row for each seed: flat, or as its two factors."""
        parts = draw_noise(seeds, sum(self.sizes), self.device).split_with_sizes(self.sizes, dim=1)
        noises = {}
        for (name, shape), part in zip(self.layout.shapes.items(), parts, strict=True):
            if name in self.rank_one_names:
                signs, vector = part.split_with_sizes(list(shape), dim=1)
                factors = [torch.full_like(signs, self.scales[name]).copysign_(signs), vector]
            else:
                factors = [part.mul_(self.scales[name])]
            if name in self.input_directions:
                index, direction = self.input_directions[name]
                weight = (1 - RANDOM_INPUT_SHARE) ** 0.5 * (1 if index else self.scales[name])
                factors[index].mul_(RANDOM_INPUT_SHARE**0.5).add_(direction, alpha=weight)
            if name in column_scales:
                factors[-1].view(len(seeds), -1, shape[1]).mul_(column_scales[name])
            if name in self.padding_rows:
                factors[0].view(len(seeds), shape[0], -1)[:, self.padding_rows[name]] = 0
            noises[name] = factors
        return noises

    def _repair_genes(self, genes: Tensor) -> Tensor:
        if self.repair is None:
            return genes
        return torch.from_numpy(self.repair(genes.numpy(force=True))).to(self.device)

    def _to_column(self, steps: Array | Tensor) -> Tensor:
        values = steps if isinstance(steps, Tensor) else torch.from_numpy(steps.astype(np.float32))
        return values.to(self.device, torch.float32)[:, None]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_device_cache": None}
