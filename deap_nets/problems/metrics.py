"""scikit-learn's metrics of classification, for a whole population at once.

Each takes logits (models, rows, classes), labels and the rows' weights, and gives a score for each
model. With two classes the second is the positive one. With more, each counts equally.
"""

from functools import partial

import torch
from torch import Tensor


def f1(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """As `f1_score`, with `average="macro"` for more than two classes."""
    correct, predicted, actual = _count_by_class(logits, targets, weights)
    scores = (2 * correct / (predicted + actual)).nan_to_num()
    return (
        scores[:, 1]
        if logits.shape[2] == 2
        else _compute_masked_mean(scores, predicted + actual > 0)
    )


def balanced_accuracy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """As `balanced_accuracy_score`: the mean recall of the classes that occur."""
    correct, _, actual = _count_by_class(logits, targets, weights)
    return _compute_masked_mean(correct / actual, actual > 0)


def auc(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """As `roc_auc_score`, each class against the rest. Rows of a single class score one half."""
    if logits.shape[2] == 2:  # probabilities would round to ties
        columns = {1: logits[..., 1] - logits[..., 0]}
    else:
        columns = dict(enumerate(logits.double().log_softmax(dim=2).unbind(dim=2)))
    areas = torch.stack(
        [_compute_roc_area(each, targets == n, weights) for n, each in columns.items()]
    )
    return areas.nanmean(dim=0).nan_to_num(0.5)


def _compute_roc_area(scores: Tensor, is_positive: Tensor, weights: Tensor) -> Tensor:
    """Return the chance that a positive row outscores a negative one. A tie counts half."""
    positive, negative = scores[:, is_positive].contiguous(), scores[:, ~is_positive]
    ordered, order = negative.sort(dim=1)
    cumulative_weight = torch.nn.functional.pad(weights[~is_positive][order].cumsum(dim=1), (1, 0))
    find_ranks = partial(torch.searchsorted, ordered.contiguous(), positive)
    doubled_wins = cumulative_weight.gather(1, find_ranks(right=False)) + cumulative_weight.gather(
        1, find_ranks(right=True)
    )
    return (
        doubled_wins
        @ weights[is_positive]
        / (2 * weights[is_positive].sum() * cumulative_weight[:, -1])
    )


def _count_by_class(
    logits: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weight of each class's correct, predicted and actual rows, for each model."""
    predictions, zeros = logits.argmax(dim=2), weights.new_zeros(len(logits), logits.shape[2])
    return (
        zeros.scatter_add(1, predictions, (predictions == targets) * weights),
        zeros.scatter_add(1, predictions, weights.expand_as(predictions)),
        zeros[0].index_add(0, targets, weights).expand_as(zeros),
    )


def _compute_masked_mean(scores: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, scores, 0).sum(dim=1) / mask.sum(dim=1)
