"""A method is a model with options for `evolve`: its validation, and its run for one seed."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from deap_nets.algorithms.base import Algorithm
from deap_nets.errors import InputError
from deap_nets.evolution import evolve, resume
from deap_nets.options import HardwareOptions, WorkerOptions
from deap_nets.presets import PRESETS
from deap_nets.runs import settings
from deap_nets.runs.directory import CONFIG, METRICS, RunDirectory
from deap_nets.runs.result import Result
from deap_nets.runs.storage import load_run

Methods = Mapping[Any, Mapping[str, Any] | str | Algorithm] | Sequence[str | Algorithm]
DEFAULT_GENERATIONS = 100
OUTCOME_NEUTRAL_OPTIONS = {*HardwareOptions.__annotations__, "checkpoint_every"}
_UNFINISHED_STATES = ("unfinished", "interrupted", "terminated")


@dataclass(eq=False)
class Method:
    """One row of a comparison."""

    name: str
    model: nn.Module | str
    options: dict[str, Any]
    callback: Callable[..., Any] | None = None

    @property
    def has_time_limit(self) -> bool:
        """Whether its options or its preset set `time_limit`."""
        has_budget = self.options.keys() & settings.BUDGETS
        return "time_limit" in (self.options if has_budget else PRESETS[self.options["preset"]])

    def shorten(self, generations: int) -> Self:
        """Return a copy that runs for `generations` without a cluster or a callback."""
        removed = {*settings.BUDGETS, *WorkerOptions.__annotations__}
        options = {name: value for name, value in self.options.items() if name not in removed}
        options |= {"generations": generations, "log_every": 1}
        return replace(self, options=options, callback=None)

    def load_finished_run(self, path: Path) -> Result | None:
        """Return the run in `path`, or None if there is none or it has not finished."""
        directory = RunDirectory(path)
        if not (directory.has(CONFIG) and directory.has(METRICS)):
            return None
        result = load_run(path, **self._get_model_arguments(directory.read_config()))
        return None if result.stopped in _UNFINISHED_STATES else result

    def run(self, data: Any, seed: int, path: Path | None, **run_options: Any) -> Result:
        """Start a run, or continue the one in `path`. `run_options` override the method's."""
        if path and RunDirectory(path).has(CONFIG):
            return self.resume(data, path, **run_options)
        options = self._copy_options() | run_options
        result = evolve(self.model, data, seed=seed, out=path, callback=self.callback, **options)
        return _raise_if_interrupted(result)

    def resume(self, data: Any, path: Path, **run_options: Any) -> Result:
        """Continue the run in `path`, and pass it the code that a run directory cannot hold."""
        config = RunDirectory(path).read_config()
        names = {*config["settings"].get("pass_again", ()), "objectives", *OUTCOME_NEUTRAL_OPTIONS}
        options = {name: value for name, value in self._copy_options().items() if name in names}
        options |= self._get_model_arguments(config) | run_options
        return _raise_if_interrupted(resume(path, data=data, callback=self.callback, **options))

    def _copy_options(self) -> dict[str, Any]:
        """Copy the user's objects, so that an adaptive operator starts each run in one state."""
        return {
            name: _copy_if_possible(value) if name in settings.CODE_OPTIONS else value
            for name, value in self.options.items()
        }

    def _get_model_arguments(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that rebuild a saved model. Only the caller's code is trusted."""
        parts = {"model": self.model, "backbone": self.options.get("backbone")}
        if config["model"]["head"]:
            del parts["model"]
        modules = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
        return {**modules, "trust": config["origin"]["model"] == self.model}


def parse_methods(
    methods: Methods, model: Any, shared_options: Mapping[str, Any]
) -> dict[str, Method]:
    """Merge each method's options with `shared_options`, and raise `InputError` for a wrong one."""
    names, definitions = list[str](), list[Any]()
    if isinstance(methods, Mapping):
        names, definitions = list(map(str, methods)), list(methods.values())
    elif isinstance(methods, list | tuple) and all(
        isinstance(method, str | Algorithm) for method in methods
    ):
        definitions = list(methods)
        names = [
            item if isinstance(item, str) else settings.get_display_name(item) for item in methods
        ]
    if not names:
        raise InputError('Give methods as ["ga", "es"], or as {"name": {"algorithm": "ga"}, ...}.')
    require_distinct_names(names, "method")
    return {
        name: _parse_method(name, definition, {"model": model, **shared_options})
        for name, definition in zip(names, definitions, strict=True)
    }


def require_distinct_names(names: Sequence[str], kind: str) -> None:
    """Raise `InputError` if a name is blank, or if two would look the same in a table."""
    displayed = {" ".join(name.split()) for name in names}
    if "" in displayed or len(displayed) < len(names):
        raise InputError(f"Each {kind} needs a name of its own, got {names}.")


def _parse_method(name: str, definition: Any, shared_options: Mapping[str, Any]) -> Method:
    own_options = definition if isinstance(definition, Mapping) else {"algorithm": definition}
    options = {**shared_options, **own_options}
    model, callback = options.pop("model"), options.pop("callback", None)
    try:
        if not isinstance(model, nn.Module | str):
            raise InputError(f"The model must be a module or a name, got {type(model).__name__}.")
        if "seed" in options:
            raise InputError("All methods share their seeds. Give seeds, a number or a list.")
        options = settings.validate_run_options(options)
    except InputError as error:
        raise InputError(f"Method {name!r}: {error}") from None
    if not options.keys() & {*settings.BUDGETS, "preset"}:
        options["generations"] = DEFAULT_GENERATIONS
    return Method(name, model, options, callback)


def _raise_if_interrupted(result: Result) -> Result:
    if result.stopped == "interrupted":
        raise KeyboardInterrupt
    return result


def _copy_if_possible(value: Any) -> Any:
    try:
        return deepcopy(value)
    except TypeError:  # it holds a file or a lock
        return value
