"""Compute the final metrics of a model. This is the only module that reads the test rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deap_nets.data.dataset import Dataset
from deap_nets.forward.tiling import run_module
from deap_nets.genomes.individual import Array
from deap_nets.problems.objectives import Objective
from deap_nets.problems.supervised.objective_evaluator import ObjectiveEvaluator
from deap_nets.problems.supervised.outputs import to_logits
from deap_nets.problems.supervised.samples import Targets

MAX_KEPT_OUTPUTS = 2**25
MAX_LISTED_OUTPUTS = 10


def build_report(
    model: nn.Module,
    weights: Tensor,
    data: Dataset,
    evaluator: ObjectiveEvaluator,
    objectives: Sequence[Objective],
    device: torch.device,
) -> tuple[dict[str, float], dict[str, Array]]:
    """Score a model on every split in plain torch, with outliers at their full weight.

    Args:
        model: The model. It is left on the CPU.
        weights: Its evolved weights as a vector, for objectives that read them.
        data: The data set.
        evaluator: Computes the objectives from the outputs.
        objectives: The objectives to report.
        device: Where the model runs.

    Returns:
        The metrics, named like "test_loss", and the predictions on the last split for plots.
    """
    metrics: dict[str, float] = {}
    weight_matrix = weights[None].double()
    model.to(device)
    for split_name, (x, y) in data.splits.items():
        outputs = run_module(model, data.transform.to_model_inputs(x.to(device))).cpu()
        targets, tiles = get_targets(data, split_name), [(outputs[None], slice(None))]
        scores = evaluator(objectives, tiles, targets, lambda: weight_matrix)
        values = {each.name: float(score) for each, score in zip(objectives, scores, strict=True)}
        if is_regression := data.classes is None and outputs.numel() == y.numel():
            outputs, y = outputs.reshape(len(y), -1), y.reshape(len(y), -1)
            values |= _compute_r2(outputs.double(), y.double(), targets.sample_weights)
        metrics |= {f"{split_name}_{name}": value for name, value in values.items()}
    model.cpu()
    is_single_label = data.classes and not data.target.is_multilabel
    if outputs.numel() > MAX_KEPT_OUTPUTS or not (is_regression or is_single_label):
        return metrics, {}
    if is_regression:
        arrays = {"predictions": outputs, "targets": y}
        return metrics, {k: data.target.decode(v).reshape(len(y), -1) for k, v in arrays.items()}
    probabilities = to_logits(outputs, evaluator.link).softmax(dim=1)
    return metrics, {"probabilities": probabilities.numpy(), "labels": y.numpy()}


def get_targets(data: Dataset, split_name: str) -> Targets:
    """Return the targets of a split as the data set holds them, without outlier weights."""
    x, y = data.splits[split_name]
    return Targets(y, sample_weights=data.weights.get(split_name), raw_inputs=x)


def describe_task(data: Dataset) -> str:
    """Return the kind of task in a few words, with its first classes."""
    if data.classes is None:
        return "regression" + (f" of {data.outputs:,} targets" if data.outputs > 1 else "")
    names = data.target.get_class_names()
    listed = ", ".join(names[:MAX_LISTED_OUTPUTS])
    listed += ", ..." if len(names) > MAX_LISTED_OUTPUTS else ""
    if data.target.is_multilabel:
        return f"multi-label classification with {len(names):,} labels ({listed})"
    return f"classification into {len(names):,} classes ({listed})"


def _compute_r2(outputs: Tensor, y: Tensor, sample_weights: Tensor | None) -> dict[str, float]:
    """Return the mean R² over the targets, and each target's R² if there are only a few."""
    weights = y.new_ones(len(y)) if sample_weights is None else sample_weights.double()
    residual = weights @ (outputs - y).square()
    offsets = y - y[0]  # exactly zero for a constant target
    total = weights @ (offsets - weights @ offsets / weights.sum()).square()
    # As in scikit-learn, a constant target scores 1 if it is predicted exactly, and otherwise 0.
    scores = torch.where(total > 0, 1 - residual / total, (residual == 0).double()).tolist()
    metrics = {"r2": sum(scores) / len(scores)}
    if 1 < len(scores) <= MAX_LISTED_OUTPUTS:
        metrics |= {f"r2_{index}": score for index, score in enumerate(scores)}
    return metrics
