"""Small environments, each of which tests one feature."""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn

import deap_nets as dn

SHORT_RUN = {"population": 8, "generations": 4, "processes": 1}


class FixedLengthEnv(gymnasium.Env):
    """Ends after `steps` steps, and rejects an action outside its space."""

    steps = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.initialize_state()
        return self.get_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward = self.compute_reward(action)
        return self.get_observation(), reward, False, self.time >= self.steps, {}

    def initialize_state(self):
        pass


class BoilerEnv(FixedLengthEnv):
    """Unscaled units and asymmetric bounds: 5 to 45 kW must hold a pressure at 2 MPa."""

    steps = 30
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Box(5_000, 45_000, (1,), np.float32)

    def initialize_state(self):
        self.pressure = 2e6 + self.np_random.uniform(-4e4, 4e4)
        self.demand = self.np_random.uniform(0.004, 0.016)

    def get_observation(self):
        return np.array([self.pressure, self.demand, 293.15])

    def compute_reward(self, action):
        self.pressure += action[0] - 2.5e6 * self.demand
        return -abs(self.pressure - 2e6) / 1e4


class CueEnv(FixedLengthEnv):
    """Rewards the action that matches the observed cue, in any kind of observation space."""

    action_space = spaces.Discrete(2, start=5)

    def __init__(self, kind="box"):
        self.observation_space, self.encode_cue = {
            "box": (spaces.Box(0, 1, (1,)), lambda cue: np.float32([cue])),
            "discrete": (spaces.Discrete(2, start=3), lambda cue: cue + 3),
            "dict": (
                spaces.Dict([("z", spaces.Box(0, 1, (2,))), ("a", spaces.Discrete(2))]),
                lambda cue: {"z": np.ones(2, np.float32), "a": cue},
            ),
            "tuple": (
                spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(2)]),
                lambda cue: (np.int8([1, cue]), 0),
            ),
            "image": (spaces.Box(0, 255, (6, 8, 3), np.uint8), self.draw_image),
        }[kind]

    def draw_image(self, cue):
        image = np.full((6, 8, 3), 200, np.uint8)
        image[:, 4 * cue : 4 * cue + 4, 0] = 0
        return image

    def get_observation(self):
        self.cue = int(self.np_random.integers(2))
        return self.encode_cue(self.cue)

    def compute_reward(self, action):
        return action == self.cue + 5


class RecallEnv(CueEnv):
    """Shows the cue in the first step, and rewards the matching action in the last."""

    steps = 3

    def get_observation(self):
        return np.float32([0.5]) if self.time else super().get_observation()

    def compute_reward(self, action):
        return self.time == self.steps and super().compute_reward(action)


class GlobalRandomEnv(BoilerEnv):
    """Draws from NumPy's global generator, as many hand-written environments do."""

    def compute_reward(self, action):
        self.pressure += np.random.normal(0, 1000)
        return super().compute_reward(action)


class IncompleteResetEnv(BoilerEnv):
    """Keeps state across `reset`."""

    wear = 0.0

    def compute_reward(self, action):
        self.wear += 1e-3
        return super().compute_reward(action) - self.wear


class SurvivalBonusEnv(FixedLengthEnv):
    """Declares a survival bonus as MuJoCo environments do, and adds `extra` to each reward."""

    steps = 40
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, extra=0.0):
        self.extra = extra

    def get_observation(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        self.time += 1
        return (
            self.get_observation(),
            1 + self.extra,
            False,
            self.time >= self.steps,
            {"reward_survive": 1.0},
        )


class CustomNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.out(self.hidden(x).tanh())


class StatefulNetwork(nn.Module):
    """Stores its own state. Its first forward pass is that of a feedforward network."""

    def __init__(self):
        super().__init__()
        self.out, self.first = nn.Linear(1, 2), None

    def reset(self):
        self.first = None

    def forward(self, x):
        self.first = x if self.first is None else self.first
        return self.out(self.first)


class RecurrentNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.LSTMCell(1, 4, bias=False), nn.Linear(4, 2, bias=False)

    def forward(self, x, state):
        state = self.cell(x, state)
        return self.out(state[0]), state


def make_environment(factory=BoilerEnv, **keywords):
    return dn.Environment(factory, validation_seeds=4, test_seeds=4, **keywords)


def compute_mean_return(result, env, seeds=range(4)):
    total = 0.0
    for seed in seeds:
        result.model.reset()
        (observation, _), is_done = env.reset(seed=seed), False
        while not is_done:
            (action,) = result.predict([observation])
            observation, reward, terminated, truncated, _ = env.step(action)
            total, is_done = total + float(reward), terminated or truncated
    return total / len(seeds)
