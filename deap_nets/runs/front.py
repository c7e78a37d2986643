"""The non-dominated individuals at the end of a run with several objectives."""

from collections.abc import Sequence

import numpy as np

from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.genomes.individual import Genes, Individual, read_genes
from deap_nets.problems.objectives import BUILT_IN, LOSS, SOFTMAX_L2, SUM_OF_SQUARES


class Member(Individual):
    """An individual on the front, with its scores on validation data by their names."""

    validation: dict[str, float]

    @classmethod
    def create(
        cls,
        genes: Genes,
        weights: Sequence[float],
        values: Sequence[float],
        validation: dict[str, float],
    ) -> Member:
        """Return a member whose DEAP fitness has these `weights` and `values`."""
        member = cls(genes, tuple(weights))
        member.fitness.values, member.validation = values, validation
        return member


class Front(list[Member]):
    """A list of members. `result.to_model(member)` turns any of them into a model."""

    def __init__(self, members: Sequence[Member] = (), objectives: Sequence[str] = ()) -> None:
        super().__init__(members)
        self.objectives = list(objectives)

    def rows(self) -> list[dict[str, float]]:
        """Return each member's training and validation scores, as rows for a DataFrame."""
        columns = [f"train_{name}" for name in self.objectives]
        return [
            dict(zip(columns, member.fitness.values, strict=True))
            | {f"validation_{name}": value for name, value in member.validation.items()}
            for member in self
        ]

    def most_accurate(self) -> Member:
        """Return the best member on validation data: by accuracy, else by the first objective."""
        return max(self._require_members(), key=self._get_accuracy)

    def best_within(
        self, limit: float | None = None, objective: str | None = None, **limits: float
    ) -> Member:
        """Return the best member on validation data among those that satisfy the limits.

        A limit is an upper bound on a minimised score, and a lower bound on a maximised one. So
        `best_within(accuracy=0.9)` returns the smallest model that is at least 90% accurate.

        Args:
            limit: A limit on `objective`.
            objective: The name of a score. Default: the sum of squares if that is an objective, and
                otherwise the second objective.
            **limits: Limits by the score's name, as in `nonzeros=500` or `sum_of_squares=30`.

        Returns:
            The member that is best in the first objective that has no limit. If that is a
            classification loss, or if there is none, it is the most accurate member.

        Raises:
            InputError: No limit is given, a name is unknown, or no member satisfies the limits.
        """
        members: list[Member] = self._require_members()
        score_names = [*self[0].validation, SUM_OF_SQUARES.name]
        limits = {
            name if name in score_names else name.replace("_", "-"): value
            for name, value in limits.items()
        }
        if limit is not None:
            has_squares = SUM_OF_SQUARES.name in self.objectives
            default = SUM_OF_SQUARES.name if has_squares else self.objectives[1]
            limits[objective or default] = limit
        if not limits:
            raise InputError(f"Give a limit, as in best_within(100, {self.objectives[1]!r}).")
        for name, value in limits.items():
            if name not in score_names:
                raise build_unknown_name_error("score", name, dict.fromkeys(score_names))
            members = self._filter_by_limit(members, name, value)
        unlimited = [name for name in self.objectives if name not in limits]
        if not unlimited or unlimited[0] in (LOSS.name, SOFTMAX_L2.name):
            return max(members, key=self._get_accuracy)
        return max(members, key=lambda each: self._get_signed_score(each, unlimited[0]))

    def knee(self) -> Member:
        """Return the best compromise: the highest sum of validation scores, each scaled to 0..1."""
        scores = [
            [each.validation[name] for name in self.objectives] for each in self._require_members()
        ]
        signed_scores = np.array(scores) * self[0].fitness.weights
        ranges = np.maximum(np.ptp(signed_scores, axis=0), 1e-300)
        scaled = (signed_scores - np.nanmin(signed_scores, axis=0)) / ranges
        return self[int(np.nan_to_num(scaled).sum(axis=1).argmax())]

    def _filter_by_limit(self, members: list[Member], name: str, limit: float) -> list[Member]:
        sign = self._get_sign(name)
        # The tolerance for float32 rounding lets a member satisfy a limit that equals its score.
        threshold = sign * limit - 1e-6 * abs(limit)
        if kept := [each for each in members if self._get_signed_score(each, name) >= threshold]:
            return kept
        best = sign * max(self._get_signed_score(each, name) for each in members)
        raise InputError(
            f"No member satisfies the limit {limit:g}: the {'highest' if sign > 0 else 'least'} "
            f"{name.replace('-', ' ')} is {best:g}."
        )

    def _get_accuracy(self, member: Member) -> float:
        name = "accuracy" if "accuracy" in member.validation else self.objectives[0]
        return self._get_signed_score(member, name)

    def _get_signed_score(self, member: Member, name: str) -> float:
        """Return a validation score, signed so that higher is better."""
        if name not in member.validation:  # the sum of squares, when it is not an objective
            return -float(np.square(read_genes(member), dtype=float).sum())
        score = member.validation[name]
        return -np.inf if np.isnan(score) else self._get_sign(name) * score

    def _get_sign(self, name: str) -> float:
        if name in self.objectives:
            return self[0].fitness.weights[self.objectives.index(name)]
        return 1 if name in BUILT_IN and BUILT_IN[name].maximize else -1

    def _require_members(self) -> Front:
        if not self:
            raise InputError(
                "This run has no front. Use algorithm nsga2, with constraints that can be met."
            )
        return self
