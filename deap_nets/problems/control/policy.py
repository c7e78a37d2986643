"""A module that maps raw observations to valid actions."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from deap_nets.genomes.individual import Array
from deap_nets.problems.control import spaces
from deap_nets.problems.control.actions import compute_action_limits, decode_actions
from deap_nets.system.pickles import set_public_module
from deap_nets.system.signatures import get_signature

# Standardized observations are clipped at this many standard deviations.
OBSERVATION_CLIP = 10.0


@set_public_module
class Policy(nn.Module):
    """Standardizes observations, runs `network` on them, and decodes its outputs as actions.

    A network is recurrent if it is called as `outputs, state = network(x, state)`, with None as
    the first state, or if it stores its own state. Call `reset` before each episode.

    Args:
        network: Maps a float32 batch of standardized observations to outputs.
        observations: The observation space.
        actions: The action space.
        moves_channels: Whether the last axis of an observation becomes its first.

    Attributes:
        mean: The mean of each observation feature. It also replaces NaN.
        scale: The standard deviation of each observation feature.
        farthest: The magnitude at which standardized observations are clipped.
        limits: The offset, scale, lower bound and upper bound of each `Box` action.
        state: The recurrent state, or None at the start of an episode.
        rows: The batch size that `state` belongs to.
    """

    # Attribute and buffer names are part of the stored format.
    mean: Tensor
    scale: Tensor
    farthest: Tensor
    limits: Tensor

    def __init__(
        self, network: nn.Module, observations: Space, actions: Space, moves_channels: bool = False
    ) -> None:
        super().__init__()
        self.network, self.observations, self.actions = network, observations, actions
        self.moves_channels = moves_channels
        self.takes_state, self.needs_state = _inspect_state_parameter(network)
        self.state: Any = None
        self.rows = 0
        shape = spaces.get_input_shape(observations)
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("farthest", torch.tensor(OBSERVATION_CLIP, dtype=torch.float64))
        self.register_buffer("limits", torch.from_numpy(compute_action_limits(actions)))

    @classmethod
    def from_config(cls, network: nn.Module, saved: Mapping[str, Any]) -> Policy:
        """Invert `get_config`. The caller loads the parameters and buffers afterwards."""
        observation_space = spaces.deserialize_space(saved["observations"])
        action_space = spaces.deserialize_space(saved["actions"])
        return cls(network, observation_space, action_space, saved["moves_channels"])

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments other than `network`, as JSON."""
        return {
            "observations": spaces.serialize_space(self.observations),
            "actions": spaces.serialize_space(self.actions) | {"dtype": str(self.actions.dtype)},
            "moves_channels": self.moves_channels,
        }

    def reset(self) -> None:
        """Clear the recurrent state, and call `reset` on each submodule that defines it."""
        self.state = None
        for module in self.network.modules():
            if callable(reset := getattr(module, "reset", None)):
                reset()

    def forward(self, rows: Tensor) -> Tensor:
        """Return actions for a batch of raw observations, flattened unless they are a `Box`."""
        inputs = ((torch.as_tensor(rows) - self.mean) / self.scale).nan_to_num(0.0)
        outputs = self.run_network(inputs.clip(-self.farthest, self.farthest))
        actions = decode_actions(self.actions, outputs, self.limits, torch)
        return actions.to(getattr(torch, str(self.actions.dtype)))

    def predict(self, observations: Any) -> Array:
        """Return an action for each observation.

        Args:
            observations: A list of raw observations, or the batch of a vector environment.

        Returns:
            An array of actions in the dtype of the action space.

        Raises:
            InputError: If the observations do not match the observation space.
        """
        stacked = spaces.validate_observations(self.observations, observations)
        with torch.no_grad():
            return self(torch.from_numpy(stacked)).numpy()

    def run_network(self, inputs: Tensor, network: Any = None) -> Tensor:
        """Return flat outputs for standardized observations, and update the recurrent state.

        `network` is called in place of the policy's own, if it is given.
        """
        network = self.network if network is None else network
        inputs = self.arrange_channels(inputs.float(), torch)
        if (row_count := inputs.shape[0]) != self.rows:  # the state has another batch size
            self.state, self.rows = None, row_count
        passes_state = self.needs_state or (self.takes_state and self.state is not None)
        outputs = network(inputs, self.state) if passes_state else network(inputs)
        if isinstance(outputs, tuple):
            outputs, self.state = outputs[0], outputs[1] if len(outputs) == 2 else outputs[1:]
        is_flat = outputs.ndim == 2 and outputs.shape[0] == row_count
        return outputs if is_flat else outputs.reshape(row_count, -1)

    def arrange_channels(self, inputs: Any, xp: ModuleType) -> Any:
        """Apply `moves_channels` to a batch, with the array module `xp` (torch or NumPy)."""
        return xp.moveaxis(inputs, -1, 1) if self.moves_channels else inputs


def _inspect_state_parameter(network: nn.Module) -> tuple[bool, bool]:
    """Return whether `forward` accepts a state as its second argument, and whether it requires it.

    A parameter such as `deterministic=False` or `temperature=1.0` is an option, not a state.
    """
    _, *parameters = get_signature(network.forward).parameters.values()
    if not parameters or parameters[0].kind is not parameters[0].POSITIONAL_OR_KEYWORD:
        return False, False
    default = parameters[0].default
    is_option = isinstance(default, bool | str) or (isinstance(default, int | float) and default)
    return not is_option, default is parameters[0].empty
