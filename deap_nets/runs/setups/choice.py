"""The kind of setup for what a user passes as `data`, or for a saved run."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from deap_nets.problems.simulation import Simulator
from deap_nets.runs.settings import Settings, resolve_problem_config
from deap_nets.runs.setups.base import Setup
from deap_nets.runs.setups.dataset import DatasetSetup
from deap_nets.runs.setups.simulator import SimulatorSetup


def get_setup_class(data: Any) -> type[Setup]:
    """Return the class that builds a problem from `data`."""
    return SimulatorSetup if isinstance(data, Simulator) else DatasetSetup


def get_saved_setup_class(description: Mapping[str, Any]) -> type[Setup]:
    """Return the class that restores the run that a config.json describes."""
    return SimulatorSetup if "simulator" in description else DatasetSetup


def build_setup(model: nn.Module | str, data: Any, given: Settings, progress: bool) -> Setup:
    """Return the setup of a new run with these validated options."""
    setup_class = get_setup_class(data)
    config = resolve_problem_config(
        given, isinstance(model, str), setup_class.get_front_objectives(data)
    )
    return setup_class.build(model, data, config, progress)
