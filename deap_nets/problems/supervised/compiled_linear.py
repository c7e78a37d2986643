"""The softmax-l2 score of a few linear classifiers on a small minibatch, in one compiled call.

The blog's recipe scores 4 genomes on 16 rows, millions of times. At that size, dispatching torch's
operators takes ten times as long as the arithmetic.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numba import njit
from torch import nn

from deap_nets.forward.network import Network
from deap_nets.genomes.individual import Array, Genes
from deap_nets.problems.batches import Batch
from deap_nets.problems.supervised.samples import Samples
from deap_nets.system.jit import compile_kernel

# Above this many multiply-adds in a block, torch's matrix product is faster.
MAX_MULTIPLY_ADDS = 4_000_000


def is_supported(network: Network, samples: Samples) -> bool:
    """Tell whether one linear layer maps these unweighted rows to a logit for each class."""
    if len(network.stages) != 1 or type(layer := network.stages[0].layer) is not nn.Linear:
        return False
    x, y = samples
    return (
        list(network.layout.shapes.values()) == [layer.weight.shape, (layer.out_features,)]
        and layer.out_features > 1
        and x.is_cpu
        and x.dtype == torch.float32
        and x.shape[1:] == (layer.in_features,)
        and y.values.ndim == 1
        and y.sample_weights is None
        and y.outlier_weights is None
    )


def score_softmax_l2(genomes: Sequence[Genes], train: Samples, batch: Batch) -> Array:
    """Return the (genomes, 1) mean squared errors between softmax outputs and one-hot labels."""
    x, labels = train.x.numpy(), train.y.values.numpy()
    scores, rows = np.empty((len(genomes), 1)), batch.rows(len(x))
    inputs, labels = x.take(rows, axis=0), labels.take(rows)
    for index, genes in enumerate(genomes):
        scores[index] = _compute_softmax_l2(genes, inputs, labels)
    return scores


@njit(fastmath={"contract", "reassoc"})  # a sum gets SIMD only if it may be reordered
def _compute_dot_product(weights: Array, inputs: Array) -> np.float32:
    total = np.float32(0)
    for index in range(inputs.size):
        total += weights[index] * inputs[index]
    return total


@compile_kernel
def _compute_softmax_l2(genes: Genes, inputs: Array, labels: Array) -> float:
    row_count, feature_count = inputs.shape
    class_count = genes.size // (feature_count + 1)
    biases, outputs, total = genes[-class_count:], np.empty(class_count), 0.0
    for row in range(row_count):
        for label in range(class_count):
            weights = genes[label * feature_count :]
            outputs[label] = _compute_dot_product(weights, inputs[row]) + biases[label]
        largest = outputs.max()
        for label in range(class_count):
            outputs[label] = math.exp(outputs[label] - largest)
        normalizer = outputs.sum()
        for label in range(class_count):
            total += (outputs[label] / normalizer - (label == labels[row])) ** 2
    return total / row_count
