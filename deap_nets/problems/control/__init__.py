"""Policies for Gymnasium environments. Importing this package requires the `control` extra."""

from importlib.util import find_spec

from deap_nets.errors import DeapNetsError

if find_spec("gymnasium") is None:
    raise DeapNetsError('Environments need Gymnasium: pip install "deap-nets[control]"')
