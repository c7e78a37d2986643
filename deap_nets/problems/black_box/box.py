"""`BlackBox`: a user's function in place of a data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.models.named import resolve_model
from deap_nets.problems.black_box.outputs import define_outputs, describe_outputs
from deap_nets.problems.black_box.problem import BlackBoxProblem
from deap_nets.problems.black_box.vectorized import VectorizedProblem, require_vectorized_signature
from deap_nets.problems.simulation import Simulator
from deap_nets.system.pickles import set_public_module


@set_public_module
@dataclass(eq=False)
class BlackBox(Simulator):
    """Your own function of a model, in place of a data set.

    >>> import torch
    >>> import deap_nets as dn
    >>> def compute_error(model):
    ...     return (model(torch.ones(2)) - 3).abs()
    >>> box = BlackBox(compute_error, maximize=False)
    >>> dn.evolve(nn.Linear(2, 1), box, generations=50).metrics["test_score"] < 0.01
    True

    Args:
        fn: Called as `fn(model)` or `fn(model, seed)`. It returns a number, or one for each entry
            of a tuple `maximize`. NaN ranks last.
        maximize: Whether a higher score is better, or a tuple with an entry for each score.
        names: What the history calls the scores. Default: "score", or "score_1" and so on.
        vectorized: Call `fn(model, candidate_count)` or `fn(model, candidate_count, seed)` once
            for many candidates. The first dimension of the model's inputs is split evenly among
            them, in order, and `fn` returns a score for each.
        measure_ranges: The lowest and highest value of each measure, for `map-elites`. `fn` then
            returns `(score, measures)`.
        validation_seeds: How many calls validate a model, if the function is noisy.
        test_seeds: How many calls test the returned model, if the function is noisy.

    Raises:
        InputError: `fn` is not callable, or `maximize` and `names` do not match.
    """

    kind = "BlackBox"

    fn: Callable[..., Any]
    maximize: bool | Sequence[bool] = True
    names: str | Sequence[str] = ()
    vectorized: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.fn):
            raise InputError(f"A BlackBox needs a function of a model, got {self.fn!r:.60}.")
        if self.vectorized:
            require_vectorized_signature(self.fn)
        self.scores = define_outputs(self.fn, self.maximize, self.names)

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", "the black box")

    @property
    def output_names(self) -> list[str]:
        return [score.name for score in self.scores]

    def compute_fingerprint(self) -> str:
        return describe_outputs(self.scores, self.measure_ranges)

    def create_problem(self, model: nn.Module | str, config: Config) -> BlackBoxProblem:
        problem_class = VectorizedProblem if self.vectorized else BlackBoxProblem
        return problem_class(resolve_module(model, config), self, self.fn, self.scores, config)


def resolve_module(model: nn.Module | str, config: Config) -> nn.Module:
    """Return the module for a problem that does not define the shape of a model's inputs."""
    if isinstance(model, str) and ":" not in model:
        raise InputError(
            f"Without data, the shape of the model {model!r} is unknown. Pass a module, "
            "such as dn.build_model('mlp', (inputs,), outputs)."
        )
    return resolve_model(model, None, config)
