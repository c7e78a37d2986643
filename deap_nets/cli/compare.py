"""`deap-nets compare`."""

import pkgutil
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import deap_nets as dn
from deap_nets import options
from deap_nets.cli import flags
from deap_nets.cli.train import Switch, check_vectorized_flag, generate_output_path, load_dataset
from deap_nets.errors import InputError
from deap_nets.presets import default_data

Names = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]


def compare(
    *,
    algorithms: Names = (),
    presets: Names = (),
    data: Names = (),
    env: Names = (),
    vectorized: Switch = False,
    problems: Names = (),
    model: str = "linear",
    seeds: int = 5,
    metric: str | None = None,
    baseline: str | None = None,
    out: Path | None = None,
    threads: int | None = None,
    verify: bool = True,
    figures: bool = True,
    progress: bool = True,
    budget_options: flags.build_flag_group("Run", options.BudgetOptions) = {},
    data_options: flags.DataFlags = {},
    model_options: flags.ModelFlags = {},
    algorithm_options: flags.AlgorithmFlags = {},
    genome_options: flags.GenomeFlags = {},
    hardware_options: flags.HardwareFlags = {},
) -> int:
    """Run several algorithms with several seeds on one or more problems, and write their table.

    Parameters
    ----------
    algorithms
        The algorithms to compare, such as ga es cma.
    presets
        Presets to compare, such as paper-ga paper-pso.
    data
        One or more data sets, as for train.
    env
        One or more Gymnasium ids.
    vectorized
        Run each of them as a vector environment.
    problems
        One or more package.module:factory, each of which returns a data set, an Environment or
        a pair such as (model, BlackBox).
    model
        The model, as for train.
    seeds
        The number of runs of each.
    metric
        What to compare. Default: test accuracy, else the first objective on test data.
    baseline
        The one that the others are tested against. Default: the first.
    out
        The directory, whose runs are reused or continued. Default: a new one under studies/.
    threads
        Threads for each run. Default: 1, and all under a time limit.
    verify
        Check that saved runs are reproducible before reusing them.
    figures
        Draw the figures into the directory.
    progress
        Show progress bars on a terminal.
    """
    methods = {name: {"algorithm": name} for name in algorithms}
    methods |= {name: {"preset": name} for name in presets}
    if not methods:
        raise InputError("Name what to compare, as in --algorithms ga es.")
    check_vectorized_flag(vectorized, env)
    if not (data or env or problems):
        data = (default_data(next(iter(presets), None)),)
    if data_options and not data:
        flag = next(iter(data_options)).replace("_", "-")
        raise InputError(f"--{flag} is for a data set, and there is no --data.")
    loaded = {name: load_dataset(name, data_options, genome_options) for name in data}
    loaded |= {name: dn.Environment(name, vectorized=vectorized) for name in env}
    loaded |= {name: _call_problem_factory(name) for name in problems}
    problem: Any = loaded
    if len(loaded) == 1:
        (problem,) = loaded.values()
        model, problem = problem if isinstance(problem, tuple) else (model, problem)
    out = out or generate_output_path("studies")
    evolve_options = budget_options | model_options | algorithm_options | genome_options
    try:
        study = dn.compare(
            model,
            problem,
            methods,
            seeds=seeds,
            metric=metric,
            baseline=baseline,
            out=out,
            verify=verify,
            figures=figures,
            progress=progress,
            threads=threads,
            **evolve_options | hardware_options,
        )
    except KeyboardInterrupt:
        print(f"Stopped. The same command continues, with --out {shlex.quote(str(out))}")
        return 128 + signal.SIGINT
    print(f"{study}\nSaved in {out}")
    return 0


def _call_problem_factory(name: str) -> Any:
    """Call "package.module:factory", which may be in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)()
    except Exception as error:  # the user's code can raise any exception
        raise InputError(f"Cannot build the problem {name}: {error!r}") from error
