"""The base class of a trained model together with its preprocessing and postprocessing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deap_nets.runs.export.signature import TensorSpec


class Pipeline(nn.Module):
    """Maps a batch of raw inputs to a tuple of outputs. The first axis of each is the batch.

    A pipeline may keep recurrent state in its attributes, or in those of its submodules.

    Attributes:
        input_specs: The positional arguments of `forward`.
    """

    input_specs: list[TensorSpec]

    def describe_outputs(self, output_count: int) -> dict[str, str]:
        """Return the description of each of the `output_count` outputs of `forward`, by name."""
        raise NotImplementedError

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        """Return random valid inputs, drawn from torch's global generator."""
        raise NotImplementedError


def sample_tensor(spec: TensorSpec, row_count: int, shape: Sequence[int] | None = None) -> Tensor:
    """Return standard normal values, or zeros and ones if the dtype is not floating-point."""
    dtype = getattr(torch, spec.dtype)
    values = torch.randn(row_count, *(spec.shape[1:] if shape is None else shape))
    return (values if dtype.is_floating_point else values > 0).to(dtype)


def encode_one_hot(indices: Tensor, count: int) -> Tensor:
    """Return a row of `count` booleans for each index. An index out of range sets none."""
    return indices[:, None] == torch.arange(count, dtype=indices.dtype)
