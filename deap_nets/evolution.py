"""`evolve` and `resume`: a whole run in one call."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from deap import base
from torch import nn

from deap_nets.config import Config
from deap_nets.data.dataset import Dataset
from deap_nets.problems.simulation import Simulator
from deap_nets.runs.directory import CONFIG, RunDirectory
from deap_nets.runs.loop import Callback, Loop
from deap_nets.runs.result import Result
from deap_nets.runs.resuming import load_saved_run, restore_run, update_description
from deap_nets.runs.run import Run
from deap_nets.runs.settings import CODE_OPTIONS, resolve_run_config, validate_run_options
from deap_nets.runs.setups.base import Setup
from deap_nets.runs.setups.choice import build_setup
from deap_nets.runs.stored_settings import restore_config
from deap_nets.runs.toolboxes import resolve_toolbox_config
from deap_nets.runs.workers import create_executor
from deap_nets.system.devices import find_device
from deap_nets.system.randomness import GLOBAL_RNG_LOCK, seed_all, share_global_generators


def evolve(
    model: nn.Module | str | base.Toolbox,
    data: Dataset | Simulator | None = None,
    *,
    callback: Callback | None = None,
    stats: Any = None,
    halloffame: Any = None,
    progress: bool = True,
    out: str | Path | None = None,
    client: Any = None,
    **options: Any,
) -> Result:
    """Train a copy of `model`, and return the one that is best on validation data.

    >>> from deap_nets import load_data
    >>> result = evolve("linear", load_data("digits"), generations=100)
    >>> result.metrics["test_accuracy"] > 0.9
    True

    Ctrl-C ends the run with the best model so far.

    Args:
        model: A module; linear, mlp, heaviside, cnn or "package.module:factory"; or a toolbox from
            `make_toolbox`, which replaces both `model` and `data` and runs as you have changed it.
        data: A `Dataset`, or a simulator such as a `BlackBox` or an `Environment`.
        callback: Called with a `State` after each generation. Returning True stops the run.
        stats: DEAP's `Statistics` or `MultiStatistics`, which add columns to the history.
        halloffame: DEAP's `HallOfFame` or `ParetoFront`, updated with each generation.
        progress: Show a progress bar on a terminal or in a notebook.
        out: A directory for checkpoints and the result.
        client: A Dask client, whose workers evaluate the candidates.
        **options: Those of `deap_nets.options.Options`, and the fields of the algorithm.

    Returns:
        The model, with its metrics and the run's history.

    Raises:
        InputError: The model does not fit the data, an option is wrong, or `out` holds a run.
        ClusterError: A worker or the scheduler was lost. The run is saved up to that point.
    """
    start_time, given = time.perf_counter(), validate_run_options(options)
    directory = None if out is None else RunDirectory(out)
    toolbox = model if isinstance(model, base.Toolbox) else None
    with _hold_resources(given.get("device"), directory, is_new=True) as exit_stack:
        with GLOBAL_RNG_LOCK:
            seed_all(given.get("seed", 0))
            if toolbox:
                config, setup = resolve_toolbox_config(toolbox, data, given), toolbox.setup
            else:
                setup = build_setup(model, data, given, progress)
                config = resolve_run_config(given, setup.config, setup.problem)
                start_time += setup.excluded_seconds
            run = _create_run(setup, config, directory, toolbox, client, exit_stack)
            run.start_time = start_time
            loop = Loop(
                run=run,
                callback=callback,
                stats=stats,
                halloffame=halloffame,
                shows_progress=progress,
            )
            run.problem.load_recorded_calls(has_changed=False)
            loop.start()
        result = loop.complete()
    return _exit_if_terminated(result)


def resume(
    path: str | Path,
    *,
    data: Dataset | Simulator | str | Path | None = None,
    model: nn.Module | None = None,
    backbone: nn.Module | None = None,
    trust: bool = False,
    callback: Callback | None = None,
    stats: Any = None,
    halloffame: Any = None,
    progress: bool = True,
    client: Any = None,
    **options: Any,
) -> Result:
    """Continue the run in a directory from its checkpoint.

    Args:
        path: The run directory.
        data: The data or simulator, if it came from memory or is code; or the new path of its file.
        model: Any instance of the model, if it is a class of your own.
        backbone: The same for the backbone.
        trust: Import the "package.module" that the run names for its model or environment.
        callback: As in `evolve`.
        stats: As in `evolve`.
        halloffame: As in `evolve`.
        progress: As in `evolve`.
        client: As in `evolve`.
        **options: Those of `ResumeOptions`. `generations`, `evaluations` and `time_limit` are new
            totals, which replace the old budget. Also pass the run's `toolbox`, `objectives`,
            `algorithm` and operators again if they are your own code.

    Returns:
        The result of the whole run.

    Raises:
        InputError: The directory is damaged, the data has changed, or your code is missing.
    """
    directory = RunDirectory(path)
    description = directory.read_config()
    code = {name: value for name in CODE_OPTIONS if (value := options.pop(name, None)) is not None}
    with directory.reading(CONFIG):
        config, toolbox = (
            restore_config(description["settings"], options, code),
            code.get("toolbox"),
        )
    with _hold_resources(config.device, directory, is_new=False) as exit_stack:
        with GLOBAL_RNG_LOCK:
            seed_all(config.seed)
            parts: dict[str, Any] = {
                "data": data,
                "model": model,
                "backbone": backbone,
                "toolbox": toolbox,
            }
            saved = load_saved_run(
                directory, description, config, **parts, trust=trust, progress=progress
            )
            run = _create_run(saved.setup, config, directory, toolbox, client, exit_stack)
            restore_run(run, saved, has_user_code=bool(code.keys() & {"objectives", "toolbox"}))
            update_description(run, description)
        loop = Loop(
            run=run, callback=callback, stats=stats, halloffame=halloffame, shows_progress=progress
        )
        result = loop.complete()
    return _exit_if_terminated(result)


@contextmanager
def _hold_resources(
    device: str | None, directory: RunDirectory | None, is_new: bool
) -> Iterator[ExitStack]:
    """Lock the directory, and restore the global generators afterwards."""
    find_device(device)
    with ExitStack() as exit_stack:
        exit_stack.enter_context(share_global_generators())
        if directory:
            exit_stack.enter_context(directory.lock(is_new=is_new))
        yield exit_stack


def _create_run(
    setup: Setup,
    config: Config,
    directory: RunDirectory | None,
    toolbox: base.Toolbox | None,
    client: Any,
    exit_stack: ExitStack,
) -> Run:
    """Return the run with its workers, which `exit_stack` releases."""
    exit_stack.callback(setup.problem.close)
    executor = exit_stack.enter_context(
        closing(create_executor(setup.problem, config, toolbox, client))
    )
    run = Run(setup, config, directory, executor, toolbox)
    # A toolbox refers to itself, so its data would otherwise wait for the garbage collector.
    exit_stack.callback(vars(run.toolbox).clear)
    return run


def _exit_if_terminated(result: Result) -> Result:
    """SIGTERM asks the whole program to end, and the run has been saved by now."""
    if result.stopped == "terminated":
        raise SystemExit(128 + signal.SIGTERM)
    return result
