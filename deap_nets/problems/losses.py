"""torch's own losses, as a score for each row."""

import inspect
import re
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deap_nets.errors import InputError
from deap_nets.system.signatures import get_signature

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss)
_MARGIN_LOSSES = (nn.MultiMarginLoss, F.multi_margin_loss)
_PROBABILITY_LOSSES = (nn.BCELoss, F.binary_cross_entropy)
_BINARY_LOSSES = (*_PROBABILITY_LOSSES, nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits)


def is_torch_loss(given: Any) -> bool:
    """Recognise a loss of `torch.nn`, one of `torch.nn.functional`, or a `partial` of that."""
    loss_type = _get_loss_type(given)
    if isinstance(given, nn.Module):
        return loss_type.__module__ == "torch.nn.modules.loss"
    is_functional = inspect.isfunction(loss_type) and loss_type.__module__ == "torch.nn.functional"
    return is_functional and "reduction" in get_signature(loss_type).parameters


class TorchLoss:
    """A stock loss without its reduction. Called with (rows, ...) outputs, it gives (rows,)."""

    def __init__(self, loss: Any) -> None:
        loss_type = _get_loss_type(loss)
        self.name = re.sub(r"(?<=[^_])(?=[A-Z][a-z])", "_", loss_type.__name__).lower()
        self.reads_classes = loss_type in (*_CLASS_LOSSES, *_MARGIN_LOSSES)
        self.reads_numbers = not self.reads_classes and loss_type not in _BINARY_LOSSES
        self._reads_probabilities = loss_type in _PROBABILITY_LOSSES
        self._unreduced: Callable[[Tensor, Tensor], Tensor]
        if isinstance(loss, nn.Module):
            self._unreduced = loss = deepcopy(loss).to("cpu", torch.float32)
            settings = vars(loss) | loss._buffers
            vars(loss)["reduction"] = "none"
        else:
            settings = getattr(loss, "keywords", {})
            self._unreduced = partial(loss, reduction="none")
        self.reduction = settings.get("reduction", "mean")
        self._class_weights = settings.get("weight") if loss_type in _CLASS_LOSSES else None
        self._ignored = settings.get("ignore_index", -100)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.reads_classes:
            if not targets.is_floating_point() and targets.numel() < outputs.numel():
                targets = F.one_hot(targets, outputs.shape[-1])
            targets = targets.to(outputs).reshape(outputs.shape)
        # torch rejects NaN probabilities, so one failed model would fail the whole block.
        finite_outputs = outputs.nan_to_num() if self._reads_probabilities else outputs
        try:
            values = self._unreduced(finite_outputs, targets)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"{self.name} cannot score this model's outputs: {error}") from error
        values = (values + outputs * 0 if self._reads_probabilities else values).view(
            len(finite_outputs), -1
        )
        return values.sum(dim=1) if self.reduction in ("sum", "batchmean") else values.mean(dim=1)

    def get_row_weights(self, targets: Tensor) -> Tensor | None:
        """Return each row's term in the denominator of torch's mean, or None if all are 1."""
        if self.reduction != "mean" or (self._class_weights is None and self._ignored < 0):
            return None
        is_counted = (targets != self._ignored).float()
        return (
            is_counted
            if self._class_weights is None
            else is_counted * self._class_weights.to(is_counted)[targets]
        )


def _get_loss_type(loss: Any) -> Any:
    return type(loss) if isinstance(loss, nn.Module) else getattr(loss, "func", loss)
