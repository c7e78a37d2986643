"""What a run needs to know about its problem, whatever kind of problem it is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from torch import nn

from deap_nets.config import Config
from deap_nets.executors.base import Executor
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.serialization import Arrays
from deap_nets.problems.base import Problem
from deap_nets.runs import architecture
from deap_nets.runs.directory import RunDirectory
from deap_nets.runs.result import Result


class SavedParts(NamedTuple):
    """What a run directory holds of a problem."""

    description: Mapping[str, Any]
    backbone: nn.Module | None
    head: nn.Module
    codec_state: Arrays


class GivenModel(NamedTuple):
    """The weights and buffers of a model that the run's result must not be worse than."""

    weights: Genes
    buffers: Mapping[str, Array]


@dataclass(kw_only=True, eq=False)
class Setup(ABC):
    """A problem, with what turns its weights into a `Result`."""

    problem: Problem
    # The configuration that built the problem, with `init` settled.
    config: Config
    # The data set or the simulator.
    data: Any
    model_name: str
    given_model: GivenModel | None = None
    # A frozen network below the evolving one, and how long it took to prepare.
    backbone: nn.Module | None = None
    backbone_seconds: dict[str, float] = field(default_factory=dict)
    # The part of this call's time that went into the backbone, which `time_limit` excludes.
    excluded_seconds: float = 0.0

    @classmethod
    @abstractmethod
    def get_front_objectives(cls, data: Any) -> list[str]:
        """Return the scores that `nsga2` optimises by default, apart from the model's size."""

    @classmethod
    @abstractmethod
    def build(cls, model: nn.Module | str, data: Any, config: Config, progress: bool) -> Self:
        """Return the setup of a new run."""

    @classmethod
    @abstractmethod
    def reload_data(cls, data: Any, description: Mapping[str, Any], trust: bool) -> Any:
        """Return the data of a saved run, or raise `InputError` if it is missing or has changed."""

    @classmethod
    @abstractmethod
    def restore(cls, saved: SavedParts, data: Any, config: Config, progress: bool) -> Self:
        """Return the setup of a resumed run."""

    @abstractmethod
    def create_result(self, model: nn.Module) -> Result:
        """Return a result without metrics for a model from `problem.to_model`."""

    @abstractmethod
    def describe_data(self, result: Result) -> dict[str, Any]:
        """Return the keys of config.json that `reload_data` and `restore` read."""

    def join_run(  # noqa: B027 (optional hook)
        self, config: Config, executor: Executor, directory: RunDirectory | None
    ) -> None:
        """Give the problem the run's workers and directory."""

    def read_final_incumbent(self) -> GivenModel | None:
        """Return a model that the result is compared with only at the end of the run."""
        return None

    @property
    def head_path(self) -> str:
        """The submodule of the returned model that evolves."""
        return self.problem.network_path if self.backbone is None else "head"

    def get_evolved_names(self) -> list[str]:
        """Return the names that the evolving parameters have in the returned model."""
        names = self.problem.layout.shapes
        return [f"{self.head_path}.{name}".removeprefix(".") for name in names]

    def describe(self, result: Result) -> dict[str, Any]:
        """Return config.json: all that is needed to use the model, and to continue the run."""
        # Unlike the module that was passed in, the result's has the sizes of its lazy layers.
        parts = {"backbone": self.backbone, "head": result.model.get_submodule(self.head_path)}
        parameters = result.model.named_parameters()
        return {
            "origin": result.origin,
            "settings": result.settings,
            **self.describe_data(result),
            "stage_one": self.backbone_seconds,
            "target": asdict(result.target),
            "transform": result.transform.model_dump(mode="json"),
            "link": result.link,
            "task": result.task,
            "notes": result.notes,
            "model": {
                "evolved": result.evolved,
                "frozen": [name for name, parameter in parameters if not parameter.requires_grad],
                **{
                    k: architecture.describe_module(part)
                    for k, part in parts.items()
                    if part is not None
                },
            },
        }


def brings_own_weights(model: nn.Module | str) -> bool:
    """Tell whether a model is the user's module or factory, and so may have been trained."""
    return not isinstance(model, str) or ":" in model


def read_given_model(problem: Problem) -> GivenModel | None:
    """Return the weights of the problem's module, unless they are outside the run's bounds."""
    weights = problem.layout.read(problem.codec.module).numpy()
    is_valid = not problem.codec.repair or (problem.codec.repair(weights) == weights).all()
    return GivenModel(weights, problem.buffers) if is_valid else None


def get_model_name(model: nn.Module | str) -> str:
    """Return what a summary and a run directory call the model."""
    return model if isinstance(model, str) else type(model).__name__
