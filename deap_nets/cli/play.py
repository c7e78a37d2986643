"""`deap-nets play`."""

from pathlib import Path

import deap_nets as dn
from deap_nets.cli.train import Switch, check_vectorized_flag
from deap_nets.errors import InputError


def play(
    run_directory: Path,
    /,
    *,
    episodes: int = 20,
    seed: int = 0,
    gif: Path | None = None,
    env: str | None = None,
    vectorized: Switch = False,
    trust: Switch = False,
) -> None:
    """Evaluate a saved policy on episodes that were not used in training.

    Parameters
    ----------
    run_directory
        The directory of a run on an environment.
    episodes
        The number of episodes.
    seed
        The seed of the first episode. Each further episode adds 1.
    gif
        Record the first episode to this file. No display is needed.
    env
        A Gymnasium id with the same spaces, in place of the run's own environment.
    vectorized
        Run the environment that --env names as a vector environment.
    trust
        Import the package.module that the run names for its model or environment.
    """
    from deap_nets.runs.directory import RunDirectory

    check_vectorized_flag(vectorized, env)
    config = RunDirectory(run_directory).read_config()
    source = config["data"]["source"]
    if "policy" not in config:
        raise InputError(f"{run_directory} holds no policy. Train one with --env.")
    if env is None and source is None:
        raise InputError(
            "This run's environment came from a function, and a run directory holds no code. "
            "Name one with --env, or in Python use dn.Environment(function).play(dn.load_run(...))."
        )
    if env is None:
        environment = dn.Environment.from_source(source, trust)
    else:
        environment = dn.Environment(env, vectorized=vectorized)
    result = dn.load_run(run_directory, trust=trust)
    returns = environment.play(result, episodes, seed=seed, gif=gif)
    print(
        f"{environment.name}: mean return {returns.mean():.6g} over {episodes:,} episodes "
        f"(standard deviation {returns.std():.4g}, from {returns.min():.4g} to {returns.max():.4g})"
    )
    if gif:
        print(f"Saved {gif}")
