"""The `deap-nets` command. Nothing heavy is imported until a command runs."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, Group, Parameter

from deap_nets.cli.compare import compare
from deap_nets.cli.export import export
from deap_nets.cli.play import play
from deap_nets.cli.plot import plot
from deap_nets.cli.predict import predict
from deap_nets.cli.train import resume, train
from deap_nets.errors import DeapNetsError

app = App(
    name="deap-nets",
    help="Train PyTorch networks by evolution.",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    group_parameters=Group("Options", sort_key=-1),
    group_arguments=Group("Arguments", sort_key=-2),
    result_action="return_value",
)
for command in (train, resume, compare, predict, play, export, plot):
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake prints no traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return app(arguments) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (DeapNetsError, OSError) as error:
        print(f"deap-nets: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("deap-nets: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def run() -> NoReturn:
    """Be the whole process: run the command in `sys.argv`, and exit."""
    sys.exit(main())


def _show_warning(message: object, *_location: object, **_keywords: object) -> None:
    print(f"deap-nets: warning: {message}", file=sys.stderr)
