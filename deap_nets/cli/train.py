"""`deap-nets train` and `deap-nets resume`."""

import secrets
import shlex
import signal
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import deap_nets as dn
from deap_nets import options
from deap_nets.cli import flags
from deap_nets.errors import InputError
from deap_nets.presets import default_data

if TYPE_CHECKING:
    from deap_nets.runs.result import Result

Switch = Annotated[bool, Parameter(negative=())]


def train(
    *,
    data: str | None = None,
    env: str | None = None,
    vectorized: Switch = False,
    model: str = "linear",
    out: Path | None = None,
    figures: bool = True,
    progress: bool = True,
    run_options: flags.build_flag_group("Run", options.RunOptions, options.BudgetOptions) = {},
    data_options: flags.DataFlags = {},
    model_options: flags.ModelFlags = {},
    algorithm_options: flags.AlgorithmFlags = {},
    genome_options: flags.GenomeFlags = {},
    hardware_options: flags.HardwareFlags = {},
) -> int:
    """Evolve a model and write a run directory.

    Parameters
    ----------
    data
        digits (the default, or the preset's own), mnist, fashion-mnist, cifar10, a table (CSV,
        .xlsx, .parquet), an .npz, or a directory with a subdirectory of images for each class.
    env
        A Gymnasium id, such as CartPole-v1, in place of data. For one that your own module
        registers, write package.module:Id.
    vectorized
        Step the whole population in one vector environment, from gymnasium.make_vec.
    model
        linear, mlp, heaviside, cnn, for an environment rnn, or package.module:factory for your own.
    out
        The run directory. Default: a new one under runs/.
    figures
        Draw the run's figures into its directory.
    progress
        Show progress bars on a terminal.
    """
    check_vectorized_flag(vectorized, env)
    if env is None:
        name = data or default_data(run_options.get("preset"))
        problem: Any = load_dataset(name, data_options, genome_options)
    elif data is not None or data_options:
        flag = "data" if data is not None else next(iter(data_options)).replace("_", "-")
        raise InputError(f"--{flag} is for a data set, and --env takes the place of one.")
    else:
        problem = dn.Environment(env, vectorized=vectorized)
    evolve_options = (
        run_options | model_options | algorithm_options | genome_options | hardware_options
    )
    result = dn.evolve(
        model, problem, out=out or generate_output_path("runs"), progress=progress, **evolve_options
    )
    return _report_result(result, figures)


def resume(
    directory: Path,
    /,
    *,
    data: str | None = None,
    trust: Switch = False,
    figures: bool = True,
    progress: bool = True,
    budget_options: flags.build_flag_group("Run", options.BudgetOptions) = {},
    hardware_options: flags.HardwareFlags = {},
) -> int:
    """Continue a run from its checkpoint. A larger budget extends a finished run.

    Parameters
    ----------
    directory
        The run directory.
    data
        Where the run's data is now, if it has moved.
    trust
        Import the package.module that the run names for its model or environment.
    figures
        Draw the run's figures into its directory.
    progress
        Show progress bars on a terminal.
    """
    changes = budget_options | hardware_options
    return _report_result(
        dn.resume(directory, data=data, trust=trust, progress=progress, **changes), figures
    )


def check_vectorized_flag(vectorized: bool, env: object) -> None:
    """Raise `InputError` if --vectorized is given without --env."""
    if vectorized and not env:
        raise InputError("--vectorized applies to --env. Name the environment with --env.")


def load_dataset(name: str, data_options: Any, genome_options: Any) -> Any:
    """Return a data set. The objective squared-error makes regression its default task."""
    if "squared-error" in genome_options.get("objectives", ()):
        data_options = {"task": "regression", **data_options}
    return dn.load_data(name, **data_options)


def generate_output_path(parent: str) -> Path:
    """Return a path that is named after the current time."""
    # The random suffix separates runs that start in the same second.
    return Path(parent, f"{datetime.now():%Y-%m-%d-%H%M%S}-{secrets.token_hex(2)}")


def _report_result(result: Result, figures: bool) -> int:
    print(f"{result}\nSaved in {result.folder}", flush=True)
    if result.stopped == "interrupted":
        print(f"Continue with: deap-nets resume {shlex.quote(str(result.folder))}")
        return 128 + signal.SIGINT
    if figures:
        dn.plots.save_figures(result)
    return 0
