"""`deap-nets export`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

import deap_nets as dn
from deap_nets.cli.train import Switch

Shape = Annotated[
    tuple[int, ...],
    Parameter(consume_multiple=True, show_default=False, validator=validators.Number(gte=1)),
]
EXAMPLE_BATCH_SIZE = 16


def export(
    run_directory: Path, file: Path, /, *, input_shape: Shape = (), trust: Switch = False
) -> None:
    """Write a run's model as a file that runs without deap_nets, and print its inputs and outputs.

    Parameters
    ----------
    run_directory
        The run directory.
    file
        A file name that ends in .onnx, or in .pt2 for torch.export.load.
    input_shape
        For the model of a black box: the shape of one input, without the batch axis. Default: a
        vector with the input size of the first layer.
    trust
        Import the package.module:factory that the run names.
    """
    import torch

    example_inputs = None
    if input_shape:
        generator = torch.Generator().manual_seed(0)
        example_inputs = torch.randn(EXAMPLE_BATCH_SIZE, *input_shape, generator=generator)
    signature = dn.load_run(run_directory, trust=trust).export_model(file, example_inputs)
    print(f"{signature}\nSaved {file}")
