"""The description of an exported model's inputs and outputs."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

BATCH_AXIS, LENGTH_AXIS = "batch", "length"


class TensorSpec(NamedTuple):
    """One input or output. A string in `shape` names an axis that may have any size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    description: str

    @classmethod
    def from_example(cls, name: str, example: Tensor, description: str) -> TensorSpec:
        """Describe a tensor whose first axis is the batch."""
        dtype = str(example.dtype).removeprefix("torch.")
        return cls(name, dtype, (BATCH_AXIS, *example.shape[1:]), description)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} ({', '.join(map(str, self.shape))}). {self.description}"


@dataclass(frozen=True, repr=False)
class ModelSignature:
    """The inputs and outputs of an exported model, in positional order."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]

    def __repr__(self) -> str:
        sections = {"Inputs": self.inputs, "Outputs": self.outputs}
        return "\n".join(
            f"{title}:\n" + textwrap.indent("\n".join(map(str, specs)), "  ")
            for title, specs in sections.items()
        )
