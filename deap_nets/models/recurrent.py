"""The named recurrent policy."""

import torch
from torch import Tensor, nn

from deap_nets.system.pickles import set_public_module


@set_public_module
class Elman(nn.Module):
    """One tanh layer that reads the observation and its own last values (Elman, 1990)."""

    def __init__(self, inputs: int, units: int, outputs: int) -> None:
        super().__init__()
        self.inputs, self.units, self.outputs = inputs, units, outputs
        self.hidden, self.out = nn.Linear(inputs + units, units), nn.Linear(units, outputs)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        state = x.new_zeros(len(x), self.units) if state is None else state
        state = self.hidden(torch.cat([x.flatten(1), state], dim=1)).tanh()
        return self.out(state), state
