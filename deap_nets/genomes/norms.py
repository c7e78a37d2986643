"""The sum of squared weights as a function of the genes, and projection onto a limit on it.

Under conditioning, equal steps in the genes are far from equal in the weights: a column in small
units needs large weights.
Plain weight decay would be slow in some directions and diverge in others.
"""

from collections.abc import Iterable
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deap_nets.genomes.individual import Array, Deferred, Genes

# Above this fan-in the decomposition is too slow, and a layer's genes are treated as its weights.
MAX_INPUTS = 2048
NEWTON_STEPS, TOLERANCE = 30, 0.01
# The weight decay that reaches a smaller limit would overflow float32.
MIN_LIMIT = 1e-18


class Norms:
    """The sum of squares is that of `genes - origin` along some axes, each times its gain."""

    def __init__(self, codec: Any) -> None:
        layout = codec.layout
        self.origin: Genes = codec.encode(torch.zeros(layout.size)).numpy()
        gains, indices = torch.ones(layout.size), layout.unpack(torch.arange(layout.size))
        # For each conditioned layer: the indices of each unit's genes, and their axes as columns.
        self.rotations: list[tuple[Tensor, Tensor]] = []
        for weight, bias in codec.input_layers if getattr(codec, "whitening", None) else ():
            unit_indices = indices[weight].flatten(1)
            if unit_indices.shape[1] <= MAX_INPUTS:
                unit_indices = (
                    torch.cat([unit_indices, indices[bias][:, None]], dim=1)
                    if bias
                    else unit_indices
                )
                decoding = _build_decoding_matrix(
                    codec.whitening, layout.shapes[weight][1:], bool(bias)
                )
                axes, singular_values, _ = torch.linalg.svd(decoding)
                gains[unit_indices] = singular_values.square().float()
                self.rotations.append((unit_indices, axes.float()))
        if getattr(codec, "rescaling", None):
            for name in codec.output_layer:
                gains[indices[name].view(len(indices[name]), -1)] *= (
                    codec.rescaling.spread[:, None] ** 2
                )
        self.gains = gains.numpy()

    def compute_sums_of_squares(self, genomes: Array) -> Array:
        """Return the sum of squared weights of each row."""
        return (np.square(self._to_principal_axes(genomes)) * self.gains).sum(axis=1, dtype=float)

    def project(self, genomes: Array, limits: Array) -> Array:
        """Return the nearest genes whose sums of squares are at most the limits.

        This is weight decay, whose strength Newton's method finds as in a trust-region step.
        """
        coordinates = self._to_principal_axes(genomes)
        squares, decay = (
            np.square(coordinates) * self.gains,
            np.zeros((len(coordinates), 1), np.float32),
        )
        for _ in range(NEWTON_STEPS):
            shrinkage = 1 / (1 + decay * self.gains)
            remaining = squares * shrinkage * shrinkage
            excess = np.sqrt((total := remaining.sum(axis=1)) / np.maximum(limits, MIN_LIMIT)) - 1
            derivative = (remaining * shrinkage * self.gains).sum(axis=1)
            if not (is_over := (excess > TOLERANCE) & (derivative > 0)).any():
                break
            decay[is_over, 0] += (excess * total)[is_over] / derivative[is_over]
        inverse_rotations = ((unit_indices, axes.T) for unit_indices, axes in self.rotations)
        return _rotate_in_place(coordinates * shrinkage, inverse_rotations) + self.origin

    def _to_principal_axes(self, genomes: Array) -> Array:
        return _rotate_in_place(genomes - self.origin, self.rotations)


class ProjectionQueue:
    """Collects genomes, and projects them to their limits in one batch when the first is read."""

    def __init__(self, codec: Any) -> None:
        self.codec = codec
        self.pending: list[tuple[Genes, float]] = []
        self.projected: list[Genes] = []

    def add(self, genes: Genes, limit: float) -> Deferred:
        """Return a function that gives the repaired `genes`, with a sum of squares in `limit`."""
        self.pending.append((genes, limit))
        return partial(self._get_genes, len(self.projected) + len(self.pending) - 1)

    def _get_genes(self, index: int) -> Genes:
        if index >= len(self.projected):
            genomes, limits = map(np.array, zip(*self.pending, strict=True))
            if limits.min() < inf:
                genomes = self.codec.norms.project(genomes, limits)
            self.projected += list(self.codec.repair_genes(genomes))
            self.pending = []
        return self.projected[index].copy()  # a view would keep the whole matrix alive


def _rotate_in_place(genomes: Array, rotations: Iterable[tuple[Tensor, Tensor]]) -> Array:
    """Multiply each unit's genes by its layer's rotation, and return `genomes`."""
    matrix = torch.from_numpy(genomes)
    for unit_indices, axes in rotations:
        matrix[:, unit_indices] = matrix[:, unit_indices] @ axes
    return genomes


def _build_decoding_matrix(whitening: Any, shape: torch.Size, has_bias: bool) -> Tensor:
    """Return the matrix that turns a row of one unit's genes into its weights and bias."""
    count = shape.numel()
    rows = torch.eye(count, dtype=torch.float64).view(count, *shape).movedim(1, -1)
    rows = whitening.fold(rows.reshape(-1, shape[0])).view(rows.shape)
    decoding = torch.eye(count + has_bias, dtype=torch.float64)
    decoding[:count, :count] = rows.movedim(-1, 1).reshape(count, count)
    if has_bias:
        decoding[:count, count] = -(rows * whitening.centre).reshape(count, -1).sum(dim=1)
    return decoding
