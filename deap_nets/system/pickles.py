"""The module names by which pickles refer to classes."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# Modules that pickles of version 0.2.0 name, and where their classes are defined.
_MOVED_MODULES = {
    "genome": "genomes.individual",
    "nets": "forward",
    "nets.layers": "forward.layers",
}


class _ForwardingModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        new_name = _MOVED_MODULES[self.__name__.removeprefix("deap_nets.")]
        return getattr(import_module(f"deap_nets.{new_name}"), name)


def register_moved_modules() -> None:
    """Let `pickle` and `torch.load` find individuals and layers in their former modules."""
    for name in _MOVED_MODULES:
        sys.modules.setdefault(f"deap_nets.{name}", _ForwardingModule(f"deap_nets.{name}"))


def set_public_module[T: type](stored_class: T) -> T:
    """Make pickles refer to a class as `deap_nets.<name>`, so that its file can be moved."""
    stored_class.__module__ = "deap_nets"
    return stored_class
