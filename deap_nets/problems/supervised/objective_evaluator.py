"""Compute the objectives' scores from a population's outputs, in a run and for its report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from deap_nets.errors import InputError
from deap_nets.problems.losses import TorchLoss
from deap_nets.problems.objectives import (
    LOSS,
    MAE,
    SCALED_ERROR,
    SQUARED_ERROR,
    BuiltIn,
    ClassificationMetric,
    Objective,
    RowMean,
    WeightObjective,
    needs_classes,
)
from deap_nets.problems.supervised.outputs import Link, to_logits
from deap_nets.problems.supervised.samples import Targets, select_probe_rows

# Returns the (models, weights) matrix. Decoding is costly, so it is called only when needed.
GetWeights = Callable[[], Tensor]
_GROWTH_ORDERS: dict[Objective, int] = {LOSS: 1, MAE: 1, SQUARED_ERROR: 2, SCALED_ERROR: 2}


@dataclass(eq=False, kw_only=True)
class ObjectiveEvaluator:
    """Applies objectives to outputs of the shape (models, rows, ...).

    Attributes:
        link: What a classifier's outputs represent.
        target_std: Each regression target's standard deviation.
        has_float_labels: Whether custom objectives receive class labels as floats.
        is_multilabel: Whether each output is an independent label.
        to_model_inputs: Converts `Targets.raw_inputs` to the form that the model reads.
        column_target_objectives: The custom objectives that need targets of the shape (rows, 1).
        constrained_objectives: The objectives with a limit, which outlier weights do not affect.
    """

    link: Link = "logits"
    target_std: Tensor | None = None
    has_float_labels: bool = False
    is_multilabel: bool = False
    to_model_inputs: Callable[[Tensor], Any] | None = None
    column_target_objectives: list[Objective] = field(default_factory=list)
    constrained_objectives: list[Objective] = field(default_factory=list)

    def __call__(
        self,
        objectives: Sequence[Objective],
        tiles: Iterable[tuple[Tensor, slice]],
        targets: Targets,
        get_weights: GetWeights,
    ) -> list[Tensor]:
        """Return a vector of the models' scores for each objective.

        Args:
            objectives: The objectives to compute.
            tiles: The outputs for consecutive slices of the rows, each with its slice.
            targets: The targets of all rows.
            get_weights: Returns the models' weights.
        """
        tile_sums: dict[Objective, list[Tensor]] = {o: [] for o in objectives if o.is_row_mean}
        kept_outputs, keeps_outputs = [], needs_all_outputs(objectives)
        for outputs, rows in tiles:
            for objective, sums in tile_sums.items():
                sums.append(self.compute_terms(objective, outputs, targets[rows]).sum(dim=1))
            if keeps_outputs:
                kept_outputs.append(outputs)
        all_outputs = torch.cat(kept_outputs, dim=1) if kept_outputs else targets.values

        def compute_scores(objective: Objective) -> Tensor:
            if objective in tile_sums:
                sums = tile_sums[objective]
                total = sums[0] if len(sums) == 1 else torch.stack(sums).sum(dim=0)
                total = total if total.is_mps else total.double()
                return total / (self.compute_divisor(objective, targets) or 1)
            if type(objective) is WeightObjective:
                return objective.fn(get_weights(), targets.values)
            if type(objective) is ClassificationMetric:
                return self._compute_metric(objective, all_outputs, targets)
            return self._call_custom(objective, all_outputs, targets, get_weights)

        return list(map(compute_scores, objectives))

    def compute_divisor(self, objective: Objective, targets: Targets) -> float:
        """Return the denominator of a mean over these rows: their count or their total weight."""
        weights = targets.sample_weights
        if isinstance(objective.fn, TorchLoss):
            loss_weights = objective.fn.get_row_weights(targets.values)
            if loss_weights is not None:
                weights = loss_weights if weights is None else loss_weights * weights
        return len(targets) if weights is None else float(weights.cpu().double().sum())

    def compute_row_scores(self, objective: Objective, outputs: Tensor, targets: Targets) -> Tensor:
        """Return (models, rows) scores whose unweighted mean over the rows is the objective."""
        terms = self.compute_terms(objective, outputs, targets)
        divisor = self.compute_divisor(objective, targets)
        return terms if divisor in (0, len(targets)) else terms * (len(targets) / divisor)

    def compute_terms(self, objective: Objective, outputs: Tensor, targets: Targets) -> Tensor:
        """Return (models, rows) scores whose sum over `compute_divisor` is the objective."""
        scores = self._compute_unweighted_terms(objective, outputs, targets)
        if targets.outlier_weights is not None and objective not in self.constrained_objectives:
            scores = scores * targets.outlier_weights ** get_growth_order(objective)
        return scores if targets.sample_weights is None else scores * targets.sample_weights

    def detect_target_shapes(
        self, objectives: Sequence[Objective], targets: Targets, weights: Tensor
    ) -> None:
        """Set `column_target_objectives`, for a model whose outputs have the shape (rows, 1).

        With a vector of targets, torch broadcasts `outputs - targets` to all pairs of rows. An
        objective in which that happens gives the same score for any order of the targets.

        Args:
            objectives: The objectives to probe. Only custom ones are called.
            targets: The training targets, as a vector.
            weights: A vector of the model's weights, for objectives that read them.
        """
        if not (custom_objectives := list(filter(_is_custom, objectives))):
            return
        sample = targets[select_probe_rows(targets.values)]
        if sample.sample_weights is not None:
            sample = replace(sample, sample_weights=torch.ones_like(sample.sample_weights))
        outputs = sample.values[None, :, None].float()
        if self.has_float_labels:
            outputs = torch.linspace(0.05, 0.95, len(sample)).to(outputs)[None, :, None]
            outputs = outputs.logit() if self.link == "logits" else outputs

        def depends_on_order(objective: Objective, shape: tuple[int, ...]) -> bool:
            def score(values: Tensor) -> Tensor:
                reordered = replace(sample, values=values.view(shape))
                return self._call_custom(objective, outputs, reordered, lambda: weights[None])

            try:
                ascending, descending = score(sample.values), score(sample.values.flip(0))
            except Exception:  # user code may reject a shape with any exception
                return False
            return not torch.allclose(ascending, descending, rtol=1e-4, atol=0, equal_nan=True)

        self.column_target_objectives = [
            objective
            for objective in custom_objectives
            if not depends_on_order(objective, (-1,)) and depends_on_order(objective, (-1, 1))
        ]

    def _compute_metric(self, objective: Objective, outputs: Tensor, targets: Targets) -> Tensor:
        logits, labels = to_logits(outputs, self.link, rows_axis=1).cpu(), targets.values.cpu()
        weights = targets.sample_weights
        weights = (torch.ones(len(labels)) if weights is None else weights.cpu()).double()
        tasks = [(logits, labels)]
        if self.is_multilabel:  # each label is a binary classification
            columns = zip(logits.unbind(dim=2), labels.unbind(dim=1), strict=True)
            tasks = [(to_logits(column, "logits", rows_axis=1), y) for column, y in columns]
        scores = torch.stack([objective.fn(*task, weights) for task in tasks]).mean(dim=0)
        return scores + 0 * logits.amax(dim=(1, 2))  # propagate NaN outputs

    def _compute_unweighted_terms(
        self, objective: Objective, outputs: Tensor, targets: Targets
    ) -> Tensor:
        values = targets.values
        if needs_classes(objective):
            outputs = to_logits(outputs, self.link, rows_axis=1)
            if self.is_multilabel:  # each label of each row is a binary classification
                logits = to_logits(outputs.flatten(1), "logits", rows_axis=1)
                return objective.fn(logits, values.flatten()).view(outputs.shape).mean(dim=2)
        elif objective is SCALED_ERROR and self.target_std is not None:
            target_std = self.target_std.to(outputs)
            outputs = outputs.reshape(*outputs.shape[:2], -1) / target_std
            values = values.reshape(len(values), -1) / target_std
        if type(objective) is RowMean:
            return objective.fn(outputs, values)
        return self._call_per_row(objective, outputs, targets)

    def _call_per_row(self, objective: Objective, outputs: Tensor, targets: Targets) -> Tensor:
        """Score the rows of all models in one call, since rows are independent."""
        model_count = len(outputs)
        rows = outputs.cpu().flatten(0, 1).contiguous()
        values = torch.cat([self._format_targets(objective, targets)] * model_count)
        keywords = self._get_inputs_keyword(objective, targets, model_count)
        scores = torch.as_tensor(objective.fn(rows, values, **keywords))
        if scores.shape not in ((len(rows),), (len(rows), 1)):
            raise InputError(
                f"With per_row, the objective {objective.name} must return a number for each of "
                f"{len(rows):,} rows; it gave the shape {tuple(scores.shape)}."
            )
        return scores.to(outputs.device, torch.float32).reshape(model_count, -1)

    def _call_custom(
        self, objective: Objective, outputs: Tensor, targets: Targets, get_weights: GetWeights
    ) -> Tensor:
        """Call a custom objective for each model. On the CPU it can use NumPy and own tensors."""
        if objective.per_row:
            return self.compute_terms(objective, outputs, targets).mean(dim=1)
        shared = self._get_inputs_keyword(objective, targets) | _get_weights_keyword(
            objective, targets
        )
        keywords = [shared] * len(outputs)
        if "genes" in objective.extras:
            keywords = [shared | {"genes": row} for row in get_weights().float().cpu().clone()]
        values = self._format_targets(objective, targets)
        scores = [
            objective.fn(model_outputs.contiguous(), values, **model_keywords)
            for model_outputs, model_keywords in zip(outputs.cpu(), keywords, strict=True)
        ]
        try:
            return torch.stack([_to_scalar(score) for score in scores])
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The objective {objective.name} must return one number, got {scores[0]!r:.80}."
            ) from error

    def _format_targets(self, objective: Objective, targets: Targets) -> Tensor:
        values = targets.values.cpu()
        values = values.float() if self.has_float_labels and _is_custom(objective) else values
        return values[:, None] if objective in self.column_target_objectives else values

    def _get_inputs_keyword(
        self, objective: Objective, targets: Targets, repeat_count: int = 1
    ) -> dict[str, Any]:
        x = targets.raw_inputs
        if x is None or self.to_model_inputs is None or "inputs" not in objective.extras:
            return {}
        return {"inputs": self.to_model_inputs(torch.cat([x.cpu()] * repeat_count))}


def needs_all_outputs(objectives: Sequence[Objective]) -> bool:
    """Return whether any objective reads all rows at once, so that every tile must be kept."""
    return not all(type(each) is WeightObjective or each.is_row_mean for each in objectives)


def get_growth_order(objective: Objective) -> int:
    """Return the power of the outputs' size with which a known loss grows, or otherwise 0."""
    if isinstance(objective.fn, TorchLoss):
        return 2 if objective.name.startswith("mse_loss") else 1
    return _GROWTH_ORDERS.get(objective, 0)


def _is_custom(objective: Objective) -> bool:
    return not isinstance(objective, BuiltIn) and not isinstance(objective.fn, TorchLoss)


def _get_weights_keyword(objective: Objective, targets: Targets) -> dict[str, Tensor]:
    if targets.sample_weights is None:
        return {}
    if "sample_weight" not in objective.extras:
        raise InputError(
            f"The rows have weights, which the objective {objective.name} would ignore. Give its "
            "function a parameter sample_weight, or return a score for each row and set per_row."
        )
    return {"sample_weight": targets.sample_weights.cpu()}


def _to_scalar(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").reshape(())
