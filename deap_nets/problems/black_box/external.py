"""The problem behind `Optimizer`, whose scores are measured outside the program."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.genomes.candidates import Candidates
from deap_nets.genomes.individual import Array
from deap_nets.problems.black_box.box import resolve_module
from deap_nets.problems.black_box.outputs import define_outputs, describe_outputs
from deap_nets.problems.simulation import SimulationProblem, Simulator


@dataclass(eq=False, kw_only=True)
class ExternalScores(Simulator):
    """The description of the scores that the user will tell. See `Optimizer` for the fields."""

    kind = "Optimizer"

    maximize: bool | Sequence[bool]
    names: str | Sequence[str]
    noisy: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.outputs = define_outputs(float, self.maximize, self.names)

    @property
    def name(self) -> str:
        return "ask and tell"

    @property
    def source(self) -> dict[str, object]:
        return {
            "source": self.name,
            "maximize": [output.maximize for output in self.outputs],
            "names": self.output_names,
            "noisy": self.noisy,
            "measure_ranges": list(map(list, self.measure_ranges)),
        }

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.outputs]

    def compute_fingerprint(self) -> str:
        return describe_outputs(self.outputs, self.measure_ranges)

    def create_problem(self, model: nn.Module | str, config: Config) -> ExternalProblem:
        problem = ExternalProblem(resolve_module(model, config), self, self.outputs, config)
        problem.is_noisy = self.noisy
        return problem


class ExternalProblem(SimulationProblem):
    """Has a model and objectives, and no way to evaluate them."""

    kind = "external"
    task = "ask and tell"
    can_evaluate = False
    uses_processes = False

    def simulate(self, candidates: Candidates, seeds: Array, is_training: bool) -> Array:
        raise InputError(
            "This algorithm evaluates candidates by itself, which an Optimizer cannot do. "
            "Define its ask and tell methods, and do not call scored in them."
        )
