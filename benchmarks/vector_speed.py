"""Steps a second on vector environments, for `python benchmarks/control.py vector`.

The time of `evolve` is that of the whole call, with its checks, validation and test episodes.
"""

import time
from collections.abc import Callable
from functools import partial
from math import pi
from statistics import median

import torch
from common import load_or_compute, print_table
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from torch import nn

import deap_nets as dn

EPISODE_STEPS, HIDDEN_UNITS = 500, 16
POPULATIONS, GENERATIONS, SEEDS = (256, 4096), 100, (0, 1, 2)


class SwingUpEnv(VectorEnv):
    """The swing-up task of batched_simulators.py. A cart that leaves the track earns no more."""

    single_observation_space = spaces.Box(-torch.inf, torch.inf, (5,))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs):
        self.num_envs, self.generator = num_envs, torch.Generator()

    def reset(self, *, seed=None, options=None):
        self.generator.manual_seed(seed)
        state = 0.2 * torch.randn(4, self.num_envs, generator=self.generator)
        self.position, self.velocity, self.angle, self.spin = state
        self.angle, self.step_count = self.angle + pi, 0
        self.is_on_track = torch.ones(self.num_envs, dtype=torch.bool)
        self.terminated = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.observe(), {}

    def step(self, actions):
        sin, cos = self.sin, self.cos
        force = 10 * actions[:, 0] - 0.1 * self.velocity + 0.15 * self.spin.square() * sin
        angular_acceleration = (9.82 * sin - cos * force) / (0.4 - 0.15 * cos.square())
        self.velocity = self.velocity + 0.01 * (force - 0.15 * cos * angular_acceleration)
        self.spin = self.spin + 0.01 * angular_acceleration
        self.position = self.position + 0.01 * self.velocity
        self.angle = self.angle + 0.01 * self.spin
        self.is_on_track = self.is_on_track & (self.position.abs() < 2.4)
        rewards = self.is_on_track * (cos + 1) / 2 * (self.position * (pi / 4.8)).cos()
        self.step_count += 1
        truncated = torch.full_like(self.terminated, self.step_count >= EPISODE_STEPS)
        return self.observe(), rewards, self.terminated, truncated, {}

    def observe(self):
        self.sin, self.cos = self.angle.sin(), self.angle.cos()
        return torch.stack([self.position, self.velocity, self.cos, self.sin, self.spin], 1)


def build_model():
    return nn.Sequential(nn.Linear(5, HIDDEN_UNITS), nn.Tanh(), nn.Linear(HIDDEN_UNITS, 1))


@torch.no_grad()
def compute_returns(env, genomes, seed):
    """Run the episodes of a hand-written loop, which knows their length and normalizes nothing."""
    parts = genomes.split([5 * HIDDEN_UNITS, HIDDEN_UNITS, HIDDEN_UNITS, 1], dim=1)
    shapes = (5, HIDDEN_UNITS), (1, HIDDEN_UNITS), (HIDDEN_UNITS, 1), (1, 1)
    weight_1, bias_1, weight_2, bias_2 = (
        part.reshape(-1, *shape).contiguous() for part, shape in zip(parts, shapes, strict=True)
    )
    observations, returns = env.reset(seed=seed)[0], torch.zeros(len(genomes))
    for _ in range(EPISODE_STEPS):
        hidden = torch.baddbmm(bias_1, observations[:, None], weight_1).tanh()
        actions = torch.baddbmm(bias_2, hidden, weight_2).tanh()[:, 0]
        observations, rewards, *_ = env.step(actions)
        returns += rewards
    return returns


def run_hand_written_es(population, generations, seed):
    """Use antithetic noise from 0.3 to 0.03, centered ranks, and Adam from 0.1 to 0."""
    torch.manual_seed(seed)
    env, mean = SwingUpEnv(population), 0.1 * torch.randn(7 * HIDDEN_UNITS + 1)
    optimizer = torch.optim.Adam([mean], maximize=True)
    for generation in range(generations):
        spent, half = generation / generations, torch.randn(population // 2, len(mean))
        noise = torch.cat([half, -half])
        returns = compute_returns(env, mean + (0.3 - 0.27 * spent) * noise, 1000 + generation)
        mean.grad = (returns.argsort().argsort() / (population - 1) - 0.5) @ noise
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - spent)
        optimizer.step()
    test_return = compute_returns(SwingUpEnv(20), mean.expand(20, -1), 0).mean().item()
    return generations * population * EPISODE_STEPS, test_return


def run_swing_up(population, generations, seed):
    env = dn.Environment(SwingUpEnv, vectorized=True, num_envs=population)
    result = dn.evolve(build_model(), env, generations=generations, seed=seed, progress=False)
    return generations * population * EPISODE_STEPS, result.metrics["test_return"]


def run_cart_pole(vectorized, generations, seed):
    env = dn.Environment("CartPole-v1", vectorized=vectorized)
    metrics = dn.evolve("linear", env, generations=generations, seed=seed, progress=False).metrics
    return metrics["environment_steps"], metrics["test_return"]


def measure_run(run: Callable, generations: int, seed: int, clock: Callable = time.perf_counter):
    """Return the steps a second and the test return of a run, after a warm-up."""
    run(1, seed)
    started = clock()
    step_count, test_return = run(generations, seed)
    return step_count / (clock() - started), test_return


def print_vector_table():
    runs = {
        f"Swing-up, {population}, {name}": partial(run, population)
        for population in POPULATIONS
        for name, run in [("deap_nets", run_swing_up), ("hand-written", run_hand_written_es)]
    }
    runs["CartPole-v1, vectorized"] = partial(run_cart_pole, True)
    runs["CartPole-v1, single"] = partial(run_cart_pole, False)
    results = {name: [] for name in runs}
    for seed in SEEDS:
        for name, run in runs.items():
            measure = partial(measure_run, run, GENERATIONS, seed)
            results[name].append(load_or_compute(f"control/vector_{name}_{seed}", measure))
    rows = [
        [name, *(f"{median(column):,.0f}" for column in zip(*values, strict=True))]
        for name, values in results.items()
    ]
    print_table(["Run", "Steps a second", "Test return"], rows)
