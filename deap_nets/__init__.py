"""Train PyTorch networks by evolution, on DEAP.

Names are imported when first used, so that `deap-nets --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deap_nets.system.pickles import register_moved_modules

if TYPE_CHECKING:
    from deap_nets import encodings as encodings
    from deap_nets import operators as operators
    from deap_nets import plots as plots
    from deap_nets.algorithms.base import Algorithm as Algorithm
    from deap_nets.comparison.comparing import compare as compare
    from deap_nets.comparison.multi_problem import MultiProblemStudy as MultiProblemStudy
    from deap_nets.comparison.study import Study as Study
    from deap_nets.data.dataset import Dataset as Dataset
    from deap_nets.data.loading import load_data as load_data
    from deap_nets.errors import ClusterError as ClusterError
    from deap_nets.errors import DeapNetsError as DeapNetsError
    from deap_nets.errors import InputError as InputError
    from deap_nets.estimator import EvolutionaryClassifier as EvolutionaryClassifier
    from deap_nets.estimator import EvolutionaryRegressor as EvolutionaryRegressor
    from deap_nets.evolution import evolve as evolve
    from deap_nets.evolution import resume as resume
    from deap_nets.forward.layers import Heaviside as Heaviside
    from deap_nets.genomes.individual import Individual as Individual
    from deap_nets.models.named import build_model as build_model
    from deap_nets.optimizer import Optimizer as Optimizer
    from deap_nets.optimizer import load_optimizer as load_optimizer
    from deap_nets.problems.black_box.box import BlackBox as BlackBox
    from deap_nets.problems.control.environment import Environment as Environment
    from deap_nets.problems.objectives import Objective as Objective
    from deap_nets.problems.text.task import TextGeneration as TextGeneration
    from deap_nets.runs.result import Result as Result
    from deap_nets.runs.storage import load_run as load_run
    from deap_nets.toolbox.evaluation import dask_map as dask_map
    from deap_nets.toolbox.lamarckian import lamarckian as lamarckian
    from deap_nets.toolbox_factory import make_toolbox as make_toolbox

_SUBMODULES = ("encodings", "operators", "plots")
_PUBLIC_NAME_MODULES = {
    "Algorithm": "algorithms.base",
    "BlackBox": "problems.black_box.box",
    "ClusterError": "errors",
    "Dataset": "data.dataset",
    "DeapNetsError": "errors",
    "Environment": "problems.control.environment",
    "EvolutionaryClassifier": "estimator",
    "EvolutionaryRegressor": "estimator",
    "Heaviside": "forward.layers",
    "Individual": "genomes.individual",
    "InputError": "errors",
    "MultiProblemStudy": "comparison.multi_problem",
    "Objective": "problems.objectives",
    "Optimizer": "optimizer",
    "Result": "runs.result",
    "Study": "comparison.study",
    "TextGeneration": "problems.text.task",
    "build_model": "models.named",
    "compare": "comparison.comparing",
    "dask_map": "toolbox.evaluation",
    "evolve": "evolution",
    "lamarckian": "toolbox.lamarckian",
    "load_data": "data.loading",
    "load_optimizer": "optimizer",
    "load_run": "runs.storage",
    "make_toolbox": "toolbox_factory",
    "resume": "evolution",
}
# Classes that users do not create, but that their pickles refer to as `deap_nets.<name>`.
_PICKLED_CLASS_MODULES = {
    "DirectResult": "runs.result",
    "Elman": "models.recurrent",
    "Fitness": "genomes.individual",
    "HubEncoder": "models.hub",
    "Policy": "problems.control.policy",
    "Reshape": "forward.layers",
}
# `import *` has to work without the extras that these two need.
__all__ = [
    *(name for name in _PUBLIC_NAME_MODULES if name not in ("Environment", "TextGeneration")),
    *_SUBMODULES,
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if module_name := _PUBLIC_NAME_MODULES.get(name) or _PICKLED_CLASS_MODULES.get(name):
        return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_PUBLIC_NAME_MODULES, *_SUBMODULES]


register_moved_modules()
