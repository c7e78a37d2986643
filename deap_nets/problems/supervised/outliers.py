"""Bound the influence of rows with an extreme input, without deciding whether it is an error.

A loss grows with a row's distance from the data, so one mistyped cell can outweigh all other rows.
Weighting the row by the inverse of that distance gives it the gradient of an ordinary row.
Outliers whose labels agree, such as very large frauds, are then still learned, and the others act
as ordinary label noise.
"""

from dataclasses import replace

import torch

from deap_nets.genomes.whitening import Whitening
from deap_nets.problems.supervised.samples import Samples

# Distances are in units of a column's standard deviation, estimated with its outliers clipped.
OUTLIER_DISTANCE = 30.0
# An outlier has the influence of a row at this distance.
EQUIVALENT_DISTANCE = 0.5
# A training row is moved in to this distance. Beyond it, float32 rounding hides small perturbations
# of the row's activations, and the row dominates their standard deviation.
MAX_TRAINING_DISTANCE = 100.0


def downweight_outliers(samples: Samples, whitening: Whitening, limit_distance: bool) -> Samples:
    """Return the samples with `outlier_weights`, or unchanged if no row is an outlier.

    Args:
        samples: Rows before whitening.
        whitening: Provides each column's centre and scale.
        limit_distance: Whether to move rows towards the centre, to `MAX_TRAINING_DISTANCE`.
    """
    x = samples.x.flatten(1)
    centre, scale = whitening.centre.to(x), whitening.scale.to(x)
    max_distances = torch.maximum(x.amax(dim=0) - centre, centre - x.amin(dim=0)) * scale
    if not (columns := max_distances > OUTLIER_DISTANCE).any():
        return samples
    distances = (x[:, columns] - centre[columns]).mul_(scale[columns]).abs_().amax(dim=1)
    if limit_distance and (rows := distances > MAX_TRAINING_DISTANCE).any():
        x = x.clone()
        x[rows] = centre + (x[rows] - centre) * (MAX_TRAINING_DISTANCE / distances[rows, None])
        distances = distances.clamp(max=MAX_TRAINING_DISTANCE)
    weights = torch.where(distances > OUTLIER_DISTANCE, EQUIVALENT_DISTANCE / distances, 1)
    return Samples(x.view(samples.x.shape), replace(samples.y, outlier_weights=weights))
