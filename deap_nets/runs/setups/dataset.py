"""The setup of a run on a data set: a head that evolves, on an optional frozen backbone."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from deap_nets.config import Config
from deap_nets.data.dataset import Dataset
from deap_nets.data.resuming import reload_data
from deap_nets.errors import InputError
from deap_nets.models.named import require_buildable, resolve_model
from deap_nets.problems.supervised.matching import require_dataset
from deap_nets.problems.supervised.problem import SupervisedProblem
from deap_nets.runs import pretrained
from deap_nets.runs.result import Result
from deap_nets.runs.setups.backbone import Parts, attach_head, build_parts, join_parts
from deap_nets.runs.setups.base import (
    SavedParts,
    Setup,
    brings_own_weights,
    get_model_name,
    read_given_model,
)


@dataclass(kw_only=True, eq=False)
class DatasetSetup(Setup):
    """With a backbone, `data` holds the images and the problem's data holds their features."""

    problem: SupervisedProblem

    @classmethod
    def get_front_objectives(cls, data: Any) -> list[str]:
        return ["accuracy" if require_dataset(data).classes else "squared-error"]

    @classmethod
    def build(cls, model: nn.Module | str, data: Dataset, config: Config, progress: bool) -> Self:
        require_buildable(model, config)
        started = time.perf_counter()
        if config.backbone is None:
            parts = Parts(resolve_model(model, require_dataset(data), config), None, data, data, {})
        else:
            parts = build_parts(model, require_dataset(data), config, progress)
        excluded_seconds = 0.0 if config.backbone is None else time.perf_counter() - started
        problem = SupervisedProblem(parts.head, parts.features, config)
        is_trained = is_better_than_random = False
        if config.init is None and brings_own_weights(model):
            is_trained, is_better_than_random = _assess_weights(problem, config.seed)
        if is_trained:
            config = config.override(init="model")
            problem = SupervisedProblem(parts.head, parts.features, config)
        setup = cls._from_parts(parts, problem, config, get_model_name(model))
        setup.excluded_seconds = excluded_seconds
        if is_better_than_random or config.init == "model":
            setup.given_model = read_given_model(problem)
        return setup

    @classmethod
    def reload_data(cls, data: Any, description: Mapping[str, Any], trust: bool) -> Dataset:
        if data is None and description["data"]["source"] is None:
            raise InputError("This run's data came from memory. In Python, pass it again as data.")
        if not isinstance(data, str | Path | None):
            require_dataset(data)
        if (reloaded := reload_data(data, description)) is None:
            raise InputError(
                "The data has changed since this run was started, so its scores no longer hold. "
                "Restore the data, or start a new run."
            )
        return reloaded

    @classmethod
    def restore(cls, saved: SavedParts, data: Dataset, config: Config, progress: bool) -> Self:
        parts = attach_head(saved.head, saved.backbone, data, config, progress)
        parts = parts._replace(seconds=saved.description["stage_one"])
        problem = SupervisedProblem(parts.head, parts.features, config, saved.codec_state)
        return cls._from_parts(parts, problem, config, saved.description["origin"]["model"])

    @classmethod
    def _from_parts(
        cls, parts: Parts, problem: SupervisedProblem, config: Config, model_name: str
    ) -> Self:
        return cls(
            problem=problem,
            config=config,
            data=parts.data,
            model_name=model_name,
            backbone=parts.backbone,
            backbone_seconds=parts.seconds,
        )

    def create_result(self, model: nn.Module) -> Result:
        source = self.data.source["source"] if self.data.source else "arrays"
        return Result(
            network=join_parts(self.backbone, model),
            evolved=self.get_evolved_names(),
            transform=(self.problem.data if self.backbone is None else self.data).transform,
            target=self.problem.data.target,
            link=self.problem.objective_evaluator.link,
            task=self.problem.task,
            notes=self.problem.notes,
            settings={},
            origin={"model": self.model_name, "data": Path(source).name},
        )

    def describe_data(self, result: Result) -> dict[str, Any]:
        return {
            "data": {"source": self.data.source, "fingerprint": self.data.compute_fingerprint()}
        }


def _assess_weights(problem: SupervisedProblem, seed: int) -> tuple[bool, bool]:
    """Return whether the module's weights are trained, and whether they beat random ones."""
    module, layout = problem.codec.module, problem.layout
    if pretrained.has_learned_structure(module, layout):
        return True, True
    is_better = pretrained.beats_random_weights(problem, pretrained.REFERENCE_COUNT, seed)
    return is_better and pretrained.differs_from_initialization(module, layout), is_better
