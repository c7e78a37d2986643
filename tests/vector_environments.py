"""Vector environments for tests."""

from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class TargetEnv(VectorEnv):
    """Rows of tensors that must each output their observed target, until a random step.

    It reuses its buffers, ignores `reset_mask`, and gives a finished row NaN and large rewards.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED, "render_fps": 10}
    single_observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    single_action_space = spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, num_envs, max_length=8):
        self.num_envs, self.max_length = num_envs, max_length
        self.observations, self.rewards = torch.empty(num_envs, 2), torch.empty(num_envs)

    def reset(self, *, seed=None, options=None):
        torch.manual_seed(seed or 0)
        self.targets, self.time_step = 2 * torch.rand(self.num_envs) - 1, 0
        self.lengths = torch.randint(self.max_length // 2, self.max_length + 1, (self.num_envs,))
        return self.observe(), {}

    def step(self, actions):
        assert actions.dtype == torch.float32
        errors = (actions[:, 0] - self.targets).square()
        self.rewards.copy_(torch.where(self.time_step < self.lengths, -errors, 1000.0))
        self.time_step += 1
        return self.observe(), self.rewards, self.time_step == self.lengths, False, {}

    def observe(self):
        self.observations[:, 0] = 500 + 0.1 * self.targets
        self.observations[:, 1] = torch.where(self.time_step > self.lengths, np.nan, self.time_step)
        return self.observations

    def render(self):
        return torch.full((self.num_envs, 8, 8, 3), 20 * self.time_step, dtype=torch.uint8)
