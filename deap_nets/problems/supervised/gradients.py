"""Backpropagation for a matrix of genomes, and the check that an objective is differentiable."""

from contextlib import suppress

import torch
from torch import Tensor

from deap_nets.errors import InputError
from deap_nets.problems.constraints import Constraint
from deap_nets.problems.objectives import (
    LOSS,
    MAE,
    METRICS,
    NONZEROS,
    SQUARED_ERROR,
    Objective,
    resolve_objectives,
)
from deap_nets.problems.supervised.samples import Samples, Targets, select_probe_rows
from deap_nets.problems.supervised.scoring import DatasetScorer
from deap_nets.system.devices import seed_torch_temporarily

PROBE_GENOME_COUNT = 4
_REMEDY = "Use an algorithm without gradients instead (units, ga or es)."


class GradientFunction:
    """Computes each genome's gradient of the cost: the objective, negated if it is maximised.

    Args:
        scorer: The problem.
        genes: A matrix of genomes, which the caller may update in place between calls.
        objective: A differentiable objective.
    """

    def __init__(self, scorer: DatasetScorer, genes: Tensor, objective: Objective) -> None:
        self.scorer, self.genes, self.objective = scorer, genes, objective
        # Adam is invariant to the gradient's scale, unless tiny targets reduce it to `eps`.
        scale = scorer.target_scale ** (2 if objective is SQUARED_ERROR else objective is MAE)
        self.cost_factor = (-1 if objective.maximize else 1) / scale
        # On small batches the operation count dominates, and an unbatched genome needs fewer.
        self.is_unbatched = len(genes) == 1 and not scorer.network.has_convolutions
        views = scorer.layout.unpack(genes[0] if self.is_unbatched else genes)
        self.parameters = {name: view.detach().requires_grad_() for name, view in views.items()}

    def __call__(self, samples: Samples) -> Tensor:
        """Return the (genomes, genes) gradient on `samples`, plus that of violated constraints."""
        scorer, objective, (x, y) = self.scorer, self.objective, samples
        if objective.is_row_mean:  # accumulate over tiles, to bound the memory
            first_tile, *other_tiles = scorer.chunk_planner.plan_tiles(len(self.genes), len(y))
            factor = self.cost_factor / (
                scorer.objective_evaluator.compute_divisor(objective, y) or 1
            )
            gradient = self._backpropagate_tile(x[first_tile], y[first_tile], factor)
            for tile in other_tiles:
                gradient += self._backpropagate_tile(x[tile], y[tile], factor)
        else:
            leaf, scores = self._score_with_graph(samples, objective)
            (gradient,) = torch.autograd.grad(scores.sum() * self.cost_factor, leaf)
        for constraint in scorer.constraints:
            self._add_violation_gradient(gradient, samples, constraint)
        # User code may give NaN on one batch, which must not invalidate the genome.
        runs_user_code = type(objective) is Objective or scorer.constraints
        return gradient.nan_to_num_(0, 0, 0) if runs_user_code else gradient

    def _backpropagate_tile(self, x: Tensor, y: Targets, factor: float) -> Tensor:
        scorer, network, parameters = self.scorer, self.scorer.network, self.parameters
        forward = network.bind_one(parameters) if self.is_unbatched else network.bind(parameters)
        terms = scorer.objective_evaluator.compute_terms(
            self.objective, scorer.compute_outputs(forward, x), y
        )
        gradients = torch.autograd.grad(
            terms, [*parameters.values()], torch.full_like(terms, factor), materialize_grads=True
        )
        return torch.cat([each.reshape(len(self.genes), -1) for each in gradients], dim=1)

    def _score_with_graph(self, samples: Samples, objective: Objective) -> tuple[Tensor, Tensor]:
        leaf = self.genes.detach().requires_grad_()
        return leaf, self.scorer.score_genes(leaf, samples, [objective])[0]

    def _add_violation_gradient(
        self, gradient: Tensor, samples: Samples, constraint: Constraint
    ) -> None:
        if constraint.objective in (*METRICS, NONZEROS):
            return
        with suppress(RuntimeError):  # it is not differentiable, so only selection enforces it
            leaf, scores = self._score_with_graph(samples, constraint.objective)
            nearest = scores.detach().clamp(constraint.low, constraint.up)
            violations = (scores - nearest).abs() / torch.where(nearest == 0, 1, nearest.abs())
            gradient += torch.autograd.grad(violations.sum(), leaf)[0]


@torch.inference_mode(False)
def get_differentiable_objective(
    scorer: DatasetScorer, objective: str | Objective | None = None
) -> Objective:
    """Return the objective for Adam, after checking that its gradient reaches every parameter.

    Args:
        scorer: The problem.
        objective: By default the problem's first objective, or cross-entropy if that is a metric.

    Raises:
        InputError: If the objective has no gradient for a parameter that affects it.
    """
    default = LOSS if scorer.objectives[0] in METRICS else scorer.objectives[0]
    (objective,) = resolve_objectives([objective or default])
    network, train = scorer.network, scorer.get_samples(None)
    with seed_torch_temporarily(0), torch.enable_grad(), network.use_exact_kernels():
        genes = network.layout.draw(network.module, PROBE_GENOME_COUNT).to(scorer.device)
        samples = train.select_rows(select_probe_rows(train.y.values))
        try:
            (scores,) = scorer.score_genes(genes.requires_grad_(), samples, [objective])
            (gradient,) = torch.autograd.grad(scores.sum(), genes)
            if objective in METRICS or not gradient.any():
                raise RuntimeError("it is zero everywhere")
        except RuntimeError as error:
            raise InputError(
                f"The objective {objective.name} has no gradient on this model, so Adam cannot "
                f"refine it ({str(error).splitlines()[0]}). {_REMEDY}"
            ) from error
        for name, columns in network.layout.slices.items():
            if gradient[:, columns].any():
                continue
            if _affects_score(scorer, genes, columns, samples, objective):
                raise InputError(
                    f"No gradient reaches {name}: a step function or a detach lies above it. "
                    f"{_REMEDY} Or evolve only the parameters above it."
                )
    return objective


@torch.no_grad()
def _affects_score(
    scorer: DatasetScorer, genes: Tensor, columns: slice, samples: Samples, objective: Objective
) -> bool:
    """Return whether negating some genes changes the score. It does not if they are unused."""
    negated = genes.clone()
    negated[:, columns] *= -1
    (before,) = scorer.score_genes(genes, samples, [objective])
    (after,) = scorer.score_genes(negated, samples, [objective])
    return not torch.allclose(before, after)
