"""The scores that a run minimises or maximises."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from math import inf
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.problems import metrics
from deap_nets.problems.losses import TorchLoss, is_torch_loss
from deap_nets.system.pickles import set_public_module
from deap_nets.system.signatures import get_signature


@set_public_module
@dataclass(frozen=True, eq=False)
class Objective:
    """Your own score of one model, which need not be differentiable.

    >>> def error_rate(outputs, targets):
    ...     return (outputs.argmax(dim=1) != targets).float().mean()
    >>> Objective(error_rate, maximize=False).name
    'error_rate'

    `fn(outputs, targets)` sees all of a batch's rows at once, on the CPU, and returns one number.
    With `per_row` it returns one for each row, and their mean is the score.

    If it names them after those two, it also gets `inputs`, the same rows as the model reads them,
    and `genes`, the weights as one vector.

    With `at_most` or `at_least` it is a constraint, and `fn` may be a built-in objective's name.

    Args:
        fn: The function, or for a constraint the name of a built-in objective.
        maximize: Whether a higher score is better.
        name: The score's name in the history and the metrics. By default the function's name.
        per_row: Whether `fn` returns a score for each row.
        at_most: The highest feasible score.
        at_least: The lowest feasible score.

    Raises:
        InputError: If `fn` is neither callable nor a known name, or the limits are invalid.
    """

    fn: Any
    _: KW_ONLY
    maximize: bool = False
    name: str = ""
    per_row: bool = False
    at_most: float | None = None
    at_least: float | None = None

    def __post_init__(self) -> None:
        low, up = self.limits or (0, 0)
        if not (isinstance(low, Real) and isinstance(up, Real) and low <= up):
            raise InputError(f"Limits must be numbers, at_least <= at_most: {low!r}, {up!r}.")
        if isinstance(self.fn, str) and self.limits:
            if self.fn not in BUILT_IN:
                raise build_unknown_name_error("objective", self.fn, BUILT_IN)
            object.__setattr__(self, "name", f"{self.fn}-limit")
        elif not callable(self.fn):
            raise InputError(f"An Objective needs a function of (outputs, targets): {self.fn!r}.")
        if not self.name:
            name = getattr(self.fn, "__name__", "")
            object.__setattr__(self, "name", name if name.isidentifier() else "objective")
        if self.per_row and "genes" in self.extras:
            raise InputError(f"With per_row, {self.name} scores many models at once: no genes.")

    @property
    def limits(self) -> tuple[float, float] | None:
        """The lowest and highest score that a constraint allows."""
        low, up = self.at_least, self.at_most
        if low is None and up is None:
            return None
        return -inf if low is None else low, inf if up is None else up

    @cached_property
    def extras(self) -> frozenset[str]:
        """The parameters that `fn` names besides its first two, which may have any names."""
        try:
            parameters = get_signature(self.fn).parameters.values()
        except TypeError, ValueError:  # a function written in C
            return frozenset()
        pairs = enumerate(parameters)
        return frozenset(each.name for n, each in pairs if n > 1 or each.kind is each.KEYWORD_ONLY)

    @property
    def is_model_size(self) -> bool:
        """Whether it is `sum-of-squares` or `nonzeros`."""
        return self in (SUM_OF_SQUARES, NONZEROS)

    @property
    def is_class_metric(self) -> bool:
        """Whether it is `accuracy` or another built-in score of classes from 0 to 1."""
        return self in METRICS

    @property
    def is_row_mean(self) -> bool:
        """Whether the score is a mean over rows, so that each row has a score of its own."""
        return self.per_row or isinstance(self, RowMean)


class BuiltIn(Objective):
    """An objective that is known by its name, and scores a whole population in one call."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _built_in, (self.name,)  # the same object in every process


class RowMean(BuiltIn):
    """A mean over rows. `fn` turns outputs (models, rows, ...) into scores (models, rows)."""


class WeightObjective(BuiltIn):
    """A score of the weights alone. `fn` takes a matrix of them."""


class ClassificationMetric(BuiltIn):
    """A score of all rows together, from the `metrics` module."""


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    by_class = logits.mT.log_softmax(dim=1)
    return by_class.gather(1, targets.expand(len(by_class), 1, -1)).squeeze(1).neg()


def _compute_softmax_l2(logits: Tensor, targets: Tensor) -> Tensor:
    by_class = logits.mT.softmax(dim=1)
    one_hot = by_class.new_zeros(by_class.shape[1:]).scatter_(0, targets[None], 1.0)
    return (by_class - one_hot).square_().sum(dim=1)


def _compute_correctness(logits: Tensor, targets: Tensor) -> Tensor:
    # Four vectorised passes are much faster than argmax, and give a tie to the first class too.
    by_class = logits.mT
    classes = by_class.shape[1]
    top = by_class.amax(dim=1, keepdim=True)
    position = torch.arange(classes, dtype=top.dtype, device=top.device)[:, None]
    first = (by_class - top).sign_().mul_(classes).sub_(position).amax(dim=1)
    return (first == -targets) + top.squeeze(1) * 0  # NaN outputs give NaN


def _compute_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    return outputs.reshape(*outputs.shape[:2], -1).mT - targets.reshape(len(targets), -1).T


def _compute_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return _compute_errors(outputs, targets).square_().mean(dim=1)


def _compute_absolute_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return _compute_errors(outputs, targets).abs().mean(dim=1)


def _compute_sum_of_squares(weights: Tensor, _targets: Tensor) -> Tensor:
    return torch.linalg.vecdot(weights, weights)


def _count_nonzeros(weights: Tensor, _targets: Tensor) -> Tensor:
    return weights.bool().sum(dim=1)


LOSS = RowMean(_compute_cross_entropy, name="loss")
SOFTMAX_L2 = RowMean(_compute_softmax_l2, name="softmax-l2")
ACCURACY = RowMean(_compute_correctness, name="accuracy", maximize=True)
SQUARED_ERROR = RowMean(_compute_squared_error, name="squared-error")
# It is given outputs and targets in units of each target's standard deviation.
SCALED_ERROR = RowMean(_compute_squared_error, name="scaled-error")
MAE = RowMean(_compute_absolute_error, name="mae")
SUM_OF_SQUARES = WeightObjective(_compute_sum_of_squares, name="sum-of-squares")
NONZEROS = WeightObjective(_count_nonzeros, name="nonzeros")

# These have no gradient.
METRICS = (
    ACCURACY,
    ClassificationMetric(metrics.f1, name="f1", maximize=True),
    ClassificationMetric(metrics.balanced_accuracy, name="balanced-accuracy", maximize=True),
    ClassificationMetric(metrics.auc, name="auc", maximize=True),
)
CLASSIFICATION_OBJECTIVES = (LOSS, SOFTMAX_L2, *METRICS)
REGRESSION_OBJECTIVES = (SQUARED_ERROR, SCALED_ERROR, MAE)
BUILT_IN = {
    each.name: each
    for each in (*CLASSIFICATION_OBJECTIVES, *REGRESSION_OBJECTIVES, SUM_OF_SQUARES, NONZEROS)
}


def _built_in(name: str) -> Objective:
    """Unpickle a built-in objective. Stored pickles refer to this function by its name."""
    return BUILT_IN[name]


def needs_classes(objective: Objective) -> bool:
    """Return whether an objective reads a logit for each class."""
    fn = objective.fn
    return objective in CLASSIFICATION_OBJECTIVES or (
        isinstance(fn, TorchLoss) and fn.reads_classes
    )


def needs_numbers(objective: Objective) -> bool:
    """Return whether an objective compares outputs with regression targets."""
    fn = objective.fn
    return objective in REGRESSION_OBJECTIVES or (isinstance(fn, TorchLoss) and fn.reads_numbers)


def _wrap_torch_loss(given: Any) -> Objective:
    loss = TorchLoss(given)
    return Objective(loss, name=loss.name, per_row=True)


def resolve_objectives(objectives: Sequence[Any]) -> tuple[Objective, ...]:
    """Look up names, wrap torch's losses, and give each objective a name of its own."""
    resolved: dict[str, Objective] = {}
    for given in objectives:
        if is_torch_loss(given):
            given = _wrap_torch_loss(given)
        elif callable(given):
            raise InputError("Wrap your function: Objective(fn, maximize=True or False).")
        if not isinstance(given, Objective) and given not in BUILT_IN:
            raise build_unknown_name_error("objective", given, BUILT_IN)
        objective = given if isinstance(given, Objective) else BUILT_IN[given]
        reserved = {**BUILT_IN, "r2": None, **resolved}
        if reserved.get(objective.name, objective) != objective:
            name = f"{objective.name}_{len(resolved) + 1}"
            objective = replace(objective, name=name)
        if objective.name in resolved:
            raise InputError(f"The objective {objective.name} is listed twice.")
        resolved[objective.name] = objective
    if not resolved:
        raise InputError("At least one objective is needed.")
    return tuple(resolved.values())
