"""`make_toolbox`: a `deap.base.Toolbox` for the weights of a torch module."""

import random
from collections.abc import Sequence
from typing import Any, Unpack

from deap import base
from torch import nn

from deap_nets.config import Config
from deap_nets.errors import warn_unused_option
from deap_nets.executors.base import Executor
from deap_nets.executors.pool import Pool
from deap_nets.options import Options, ToolboxOptions, validate_options
from deap_nets.problems.simulation import SimulationProblem
from deap_nets.runs.setups.choice import get_setup_class
from deap_nets.runs.toolboxes import OPERATOR_ENTRIES
from deap_nets.system.randomness import GLOBAL_RNG_LOCK
from deap_nets.toolbox.building import build_toolbox
from deap_nets.toolbox.choices import warn_unused_operator_options
from deap_nets.toolbox.evaluation import dask_map


def make_toolbox(
    model: nn.Module | str,
    data: Any,
    *,
    hidden: Sequence[int] | None = None,
    seed: int | None = None,
    client: Any = None,
    processes: int | None = None,
    **options: Unpack[ToolboxOptions],
) -> base.Toolbox:
    """Return a toolbox whose individuals are the model's trainable weights.

    >>> import deap_nets as dn
    >>> toolbox = make_toolbox("linear", dn.load_data("digits"), bounds=(-1, 1))
    >>> len(toolbox.individual())
    650

    Args:
        model: A module, or the name of one.
        data: A `Dataset`, a `BlackBox` or an `Environment`.
        hidden: The sizes of a named model's hidden layers.
        seed: Passed to `random.seed`, which governs every entry of the toolbox.
        client: A Dask client, on whose workers `map` runs.
        processes: Without a client, the processes for a simulator. Default: one for each core.
        **options: Those of `ToolboxOptions`. With `conditioning=True`, genes are weights for
            whitened inputs, and `to_model` turns them into real ones.

    Returns:
        A toolbox with the entries individual, population, clone, evaluate, mate, mutate, select,
        map, to_model and next_batch.

    Raises:
        InputError: The model does not fit the data, or an option is wrong.
    """
    named: dict[str, Any] = {"hidden": hidden, "seed": seed, "processes": processes}
    named = dict(validate_options(Options, {k: v for k, v in named.items() if v is not None}))
    processes = named.pop("processes", None)
    config = Config.from_options({**validate_options(ToolboxOptions, options), **named})
    warn_unused_operator_options(config.options, config)
    executor = Executor() if client is None else dask_map(client).executor
    with GLOBAL_RNG_LOCK:
        if seed is not None:
            random.seed(config.seed)
        setup = get_setup_class(data).build(model, data, config, progress=False)
        problem = setup.problem
        if isinstance(problem, SimulationProblem):
            if client is None and (processes or problem.uses_processes):
                executor = Pool(processes)
            cluster_size = len(client.ncores()) if client else 1
            problem.worker_count = processes or max(problem.worker_count, cluster_size)
        elif processes:
            warn_unused_option("processes", "a data set")
        toolbox = build_toolbox(problem, setup.config, executor, random.getrandbits(62))
        problem.calibrate(toolbox.individual().genes)
    # These attributes are what `evolve(toolbox)` needs.
    toolbox.setup = setup
    toolbox.original_operators = {name: getattr(toolbox, name) for name in OPERATOR_ENTRIES}
    return toolbox
