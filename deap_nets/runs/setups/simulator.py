"""The setup of a run on a black box, an environment or any other `Simulator`."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, Self

from torch import nn

from deap_nets.config import Config
from deap_nets.data.targets import Target
from deap_nets.data.transforms import Unchanged
from deap_nets.errors import InputError
from deap_nets.executors.base import Executor
from deap_nets.genomes.individual import Array
from deap_nets.problems.simulation import RunContext, SimulationProblem, Simulator
from deap_nets.runs import pretrained
from deap_nets.runs.directory import EVALUATIONS, RunDirectory
from deap_nets.runs.result import DirectResult, Result
from deap_nets.runs.setups.base import (
    GivenModel,
    SavedParts,
    Setup,
    brings_own_weights,
    read_given_model,
)
from deap_nets.system.journal import Journal

# Under a budget of evaluations, the test for trained weights gets at most this share of it.
MAX_TEST_SHARE = 1 / 8


@dataclass(kw_only=True, eq=False)
class SimulatorSetup(Setup):
    """`data` is the simulator."""

    problem: SimulationProblem
    # The buffers of the model that was passed in, if the result must not be worse than that model.
    given_buffers: Mapping[str, Array] | None = None

    @classmethod
    def get_front_objectives(cls, data: Simulator) -> list[str]:
        return data.output_names

    @classmethod
    def build(cls, model: nn.Module | str, data: Simulator, config: Config, progress: bool) -> Self:
        if config.init is None and data.is_trained_model(model):
            config = config.override(init="model")
        problem = data.create_problem(model, config)
        problem.detect_noise()
        may_be_trained = config.init is None and brings_own_weights(model)
        if may_be_trained and (warm_problem := _continue_if_trained(model, problem, config)):
            problem, config = warm_problem, config.override(init="model")
        # New observation statistics change what a network's weights mean.
        is_comparable = config.init == "model" or (may_be_trained and not problem.buffers)
        buffers = problem.buffers if is_comparable else None
        name = model if isinstance(model, str) else type(problem.module).__name__
        return cls(
            problem=problem, config=config, data=data, model_name=name, given_buffers=buffers
        )

    @classmethod
    def reload_data(cls, data: Any, description: Mapping[str, Any], trust: bool) -> Simulator:
        kind, stored = description["simulator"], description["data"]
        if kind == "Optimizer" and not isinstance(data, Simulator):
            raise InputError("This run is an Optimizer's. Continue it with dn.load_optimizer.")
        if stored["source"] and not isinstance(data, Simulator):
            from deap_nets.problems.control.environment import Environment  # needs its extra

            new_id = {"source": str(data)} if data else {}
            data = Environment.from_source(stored["source"] | new_id, trust or bool(new_id))
        if not isinstance(data, Simulator):
            raise InputError(
                f"This run's {kind} is code of your own, and a run directory holds no code. "
                "In Python, pass it again as data."
            )
        if data.kind != kind or data.compute_fingerprint() != stored["fingerprint"]:
            raise InputError(
                f"This is not the {kind} that the run began with: that had "
                f"{stored['fingerprint']}, and this has {data.compute_fingerprint()}."
            )
        return data

    @classmethod
    def restore(cls, saved: SavedParts, data: Simulator, config: Config, progress: bool) -> Self:
        # The saved model already has its sizes and its weights.
        problem = data.create_problem(saved.head, config.override(hidden=None, weights=None))
        problem.codec.restore(saved.codec_state)
        problem.detect_noise()
        name = saved.description["origin"]["model"]
        return cls(problem=problem, config=config, data=data, model_name=name)

    def join_run(self, config: Config, executor: Executor, directory: RunDirectory | None) -> None:
        client, algorithm = getattr(executor, "client", None), config.options["algorithm"]
        context = RunContext(
            executor=executor,
            worker_count=len(client.ncores()) if client else config.processes,
            keeps_candidates=algorithm.keeps_candidates or config.toolbox,
            population=config.options.get("population", 1),
            evaluations=config.evaluations,
            generations=config.generations,
            journal=Journal(directory.path / EVALUATIONS) if directory else None,
        )
        self.problem.start(context)

    def read_final_incumbent(self) -> GivenModel | None:
        # Scores may drift, so only the last comparison counts, and no copy is held until then.
        model = None if self.given_buffers is None else read_given_model(self.problem)
        return model and model._replace(buffers=self.given_buffers or {})

    def create_result(self, model: nn.Module) -> Result:
        return DirectResult(
            network=model,
            evolved=self.get_evolved_names(),
            transform=Unchanged(shape=()),
            target=Target(),
            task=self.problem.task,
            notes=self.problem.notes,
            settings={},
            origin={"model": self.model_name, "data": self.data.name},
            is_policy="policy" in self.problem.describe_model(model),
        )

    def describe_data(self, result: Result) -> dict[str, Any]:
        return {
            "data": {"source": self.data.source, "fingerprint": self.data.compute_fingerprint()},
            "simulator": self.data.kind,
            **self.problem.describe_model(result.model),
        }


def _continue_if_trained(
    model: nn.Module | str, problem: SimulationProblem, config: Config
) -> SimulationProblem | None:
    """Return a problem that starts from the model's weights, or None if they are untrained."""
    module, layout = problem.module, problem.layout
    is_trained = pretrained.has_learned_structure(module, layout)
    if not (is_trained or pretrained.differs_from_initialization(module, layout)):
        return None
    if problem.buffers:  # a trained network reads the observations that it was trained on
        problem = problem.simulator.create_problem(model, config.override(init="model"))
    if problem.can_evaluate and not is_trained:
        affordable = MAX_TEST_SHARE * (config.evaluations or inf)
        reference_count = int(min(pretrained.REFERENCE_COUNT, affordable))
        if not pretrained.beats_random_weights(problem, reference_count, config.seed):
            return None
    problem.codec.init = "model"
    return problem
