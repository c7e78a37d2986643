"""The package's exceptions and warnings. The command line prints them without a traceback."""

import os
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class DeapNetsError(Exception):
    """The base class of the package's exceptions. The message says how to correct the cause."""


class InputError(DeapNetsError, ValueError):
    """The data, the model, an option or a directory cannot be used as given."""


class ClusterError(DeapNetsError, ConnectionError):
    """The Dask scheduler cannot be reached, or has no workers left."""


class BudgetExhaustedError(InputError):
    """A black box has too few calls left for the candidates. The run ends before them."""


def build_unknown_name_error(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """Build the error for a name that is not among `choices`."""
    choices = list(choices)
    matches = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    listed = ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed}.")


def warn_unused_option(option: str, context: str) -> None:
    """Warn that `option` has no effect, and attribute the warning to the user's call.

    It is not an error, so that a loop over algorithms can pass the same options to each.
    """
    message = f"The option {option} has no effect with {context}."
    warnings.warn(message, skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))


def build_missing_extra_error(extra: str, purpose: str) -> DeapNetsError:
    """Build the error for an optional dependency that is not installed."""
    return DeapNetsError(
        f"{purpose} needs the '{extra}' extra. In the deap_nets checkout, run: "
        f'pip install ".[{extra}]"'
    )
