"""The algorithms, one in each file. Any `Algorithm` here that sets `name` can be requested by it.

No module here imports torch when it loads, since the command line reads their fields for its help.
"""

from importlib import import_module
from pkgutil import iter_modules

from deap_nets.algorithms.base import Algorithm

ALGORITHMS: dict[str, type[Algorithm]] = {
    member.name: member
    for module in iter_modules(__path__)
    for member in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(member, type) and issubclass(member, Algorithm) and "name" in vars(member)
}
