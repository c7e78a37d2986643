"""Three control tasks written as batched tensors, each with a small tanh policy.

A rollout function takes `policy`, which maps a row of observations for each candidate to actions.
"""

from collections.abc import Callable
from math import pi
from typing import NamedTuple

import torch
from torch import Tensor, nn

Policy = Callable[[Tensor], Tensor]


class Task(NamedTuple):
    rollout: Callable[[Policy, int, torch.Generator], Tensor]
    layer_sizes: tuple[int, int, int]
    step_count: int

    def build_model(self) -> nn.Module:
        inputs, hidden, outputs = self.layer_sizes
        return nn.Sequential(
            nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs), nn.Tanh()
        )


def draw_normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def run_swing_up(policy: Policy, count: int, generator: torch.Generator) -> Tensor:
    """Swing a pole up from a cart, and balance it near the middle of a track. At most 500."""
    position, velocity, angle, spin = 0.2 * draw_normal(generator, 4, count)
    angle, returns, is_alive = angle + pi, torch.zeros_like(angle), torch.ones_like(angle)
    for _ in range(500):
        sin, cos = angle.sin(), angle.cos()
        push = 10 * policy(torch.stack([position, velocity, cos, sin, spin], 1))[:, 0]
        force = push - 0.1 * velocity + 0.15 * spin.square() * sin
        angular_acceleration = (9.82 * sin - cos * force) / (0.4 - 0.15 * cos.square())
        velocity = velocity + 0.01 * (force - 0.15 * cos * angular_acceleration)
        spin = spin + 0.01 * angular_acceleration
        position, angle = position + 0.01 * velocity, angle + 0.01 * spin
        is_alive = is_alive * (position.abs() < 2.4)
        returns += is_alive * (cos + 1) / 2 * (position * (pi / 4.8)).cos()
    return returns


def run_drone(policy: Policy, count: int, generator: torch.Generator) -> Tensor:
    """Fly a planar drone with two rotors to the origin, and hover there. At most 200."""
    x, y, angle = draw_normal(generator, 3, count) * torch.tensor(
        [[1.5], [1.5], [0.5]], device=generator.device
    )
    x_velocity, y_velocity, spin, returns = torch.zeros(4, count, device=generator.device)
    for _ in range(200):
        sin, cos = angle.sin(), angle.cos()
        left, right = policy(torch.stack([x, y, x_velocity, y_velocity, sin, cos, spin], 1)).T
        thrust = 4 * (left + right + 2)
        x_velocity = x_velocity - 0.04 * thrust * sin
        y_velocity = y_velocity + 0.04 * (thrust * cos - 9.81)
        spin = 0.98 * spin + 0.4 * (right - left)
        x, y, angle = x + 0.04 * x_velocity, y + 0.04 * y_velocity, angle + 0.04 * spin
        returns += 1 / (1 + x.hypot(y))
    return returns


def run_car(policy: Policy, count: int, generator: torch.Generator) -> Tensor:
    """Drive a car along a winding road. The return is the distance until it leaves the road."""
    offset, heading, phase = draw_normal(generator, 3, count) * 0.2
    speed, distance, returns = torch.zeros(3, count, device=generator.device)
    is_alive, lookahead = torch.ones_like(speed), torch.tensor([0.0, 2, 4], device=generator.device)
    for _ in range(300):
        ahead = distance[:, None] + lookahead
        curvature = 0.25 * (0.3 * ahead + 15 * phase[:, None]).sin() * (0.11 * ahead).cos()
        state = torch.stack([offset, heading, speed / 5], 1)
        steering, throttle = policy(torch.cat([state, 4 * curvature], 1)).T
        speed = (speed + 0.05 * (4 * throttle - 0.2 * speed)).clamp(min=0)
        turn_rate = steering * (0.5 * speed).minimum(6 / (speed + 1e-3))  # the tyres' grip
        progress = 0.05 * speed * heading.cos()
        heading = heading + 0.05 * turn_rate - curvature[:, 0] * progress
        offset, distance = offset + 0.05 * speed * heading.sin(), distance + progress
        is_alive = is_alive * (offset.abs() < 1.5)
        returns += is_alive * progress
    return returns


TASKS = {
    "swing-up": Task(run_swing_up, (5, 16, 1), 500),
    "drone": Task(run_drone, (7, 32, 2), 200),
    "car": Task(run_car, (6, 16, 2), 300),
}
