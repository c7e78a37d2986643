"""Environments as users write them: with defects, shared state, and unusual spaces."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_same_run
from torch import nn

import deap_nets as dn

gymnasium = pytest.importorskip("gymnasium")

from environments import (  # noqa: E402
    SHORT_RUN,
    BoilerEnv,
    CueEnv,
    FixedLengthEnv,
    compute_mean_return,
    make_environment,
)
from gymnasium import spaces, wrappers  # noqa: E402


class TrackingEnv(FixedLengthEnv):
    """Pays up to 1 per step for an action equal to the observed target."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def get_observation(self):
        self.target = self.np_random.uniform(-1, 1)
        return np.array([self.target])

    def compute_reward(self, action):
        return 1 - abs(float(action[0]) - self.target)


class ConstantTargetEnv(TrackingEnv):
    """Penalizes the distance of each action from `target`."""

    steps = 2

    def __init__(self, action_space, target):
        self.action_space, self.best_action = action_space, np.array(target)

    def compute_reward(self, action):
        return -np.abs(action - self.best_action).sum()


def train(factory, model="linear", **options):
    return dn.evolve(model, make_environment(factory), **{"processes": 1} | options)


@pytest.mark.slow
def test_cart_pole_with_a_declared_survival_bonus_is_solved_and_resumes_exactly(tmp_path):
    class ShapedCartPole(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=200))

        def step(self, action):
            observation, _, terminated, truncated, _ = self.env.step(action)
            reward = 1 + 0.02 * abs(observation[1]) - 0.05 * abs(observation[0])
            return observation, reward, terminated, truncated, {"reward_survive": 1.0}

    result = train(ShapedCartPole, generations=30)
    assert result.metrics["test_return"] > 195
    train(ShapedCartPole, generations=30, out=tmp_path, callback=lambda s: s.generation == 12)
    resumed = dn.resume(tmp_path, data=make_environment(ShapedCartPole), processes=1)
    assert_same_run(resumed, result)


def test_shape_of_a_box_does_not_affect_training():
    class PricesEnv(TrackingEnv):
        def __init__(self, shape):
            self.observation_space = spaces.Box(-np.inf, np.inf, shape, np.float64)

        def get_observation(self):
            prices = self.np_random.normal(20_000, 500, 12)
            rates = np.full(12, 0.01 + 0.002 * super().get_observation()[0])
            return np.stack([prices, rates], axis=1).reshape(self.observation_space.shape)

    flat, nested = (train(partial(PricesEnv, s), generations=20) for s in [(12, 2), (3, 4, 2)])
    assert nested.metrics["test_return"] == pytest.approx(flat.metrics["test_return"])
    assert nested.metrics["test_return"] > 7


@pytest.mark.parametrize(("probability", "expected"), [(0.002, 9), (0.05, 8.5)])
def test_sentinel_observations_do_not_distort_the_scale(probability, expected):
    class SentinelEnv(TrackingEnv):
        def get_observation(self):
            observation = super().get_observation()
            return np.array([-9999.0]) if self.np_random.random() < probability else observation

    result = train(SentinelEnv, generations=30)
    assert make_environment(SentinelEnv).play(result, 30).mean() > expected


def test_nan_observations_and_rewards_are_replaced_and_counted():
    class NanEnv(TrackingEnv):
        observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

        def get_observation(self):
            return np.append(super().get_observation(), self.np_random.choice([np.nan, 0, 1]))

        def compute_reward(self, action):
            return np.nan if self.np_random.random() < 0.05 else super().compute_reward(action)

    result = train(NanEnv, generations=30)
    assert result.predict([[0.5, np.nan]]).item() == pytest.approx(0.5, abs=0.1)
    assert result.metrics["test_return"] > 8
    steps, count = result.metrics["environment_steps"], result.metrics["nan_observations"]
    assert count / steps == pytest.approx(1 / 3, rel=0.1)
    assert result.metrics["nan_rewards"] / steps == pytest.approx(0.05, rel=0.3)
    assert f"{count:,} observations" in str(result)


def test_nan_rewards_are_not_preferred_to_negative_rewards():
    class DivergingEnv(TrackingEnv):
        def compute_reward(self, action):
            return np.nan if action[0] > 0.5 else -1 - abs(float(action[0]))

    result = train(DivergingEnv, generations=20)
    assert result.predict([[-1], [0], [1]]).max() < 0.5


def test_instances_that_share_a_simulator_train_like_independent_ones():
    class SharedSimulatorEnv(TrackingEnv):
        def get_observation(self):
            observation = super().get_observation()
            SharedSimulatorEnv.target = self.__dict__.pop("target")
            return observation

    assert_same_run(train(SharedSimulatorEnv, **SHORT_RUN), train(TrackingEnv, **SHORT_RUN))


def test_simulator_that_allows_one_instance_trains():
    class SingleInstanceEnv(TrackingEnv):
        is_open = False

        def __init__(self):
            if SingleInstanceEnv.is_open:
                raise RuntimeError("The simulator is already running.")
            SingleInstanceEnv.is_open = True

        def close(self):
            SingleInstanceEnv.is_open = False

    result = train(SingleInstanceEnv, **SHORT_RUN)
    assert_same_run(result, train(TrackingEnv, **SHORT_RUN))
    assert "one at a time" in str(result)


@pytest.mark.parametrize("convert", [np.atleast_1d, lambda reward: torch.tensor([reward])])
def test_reward_with_one_element_is_accepted(convert):
    result = train(lambda: wrappers.TransformReward(CueEnv(), convert), **SHORT_RUN)
    assert result.metrics["test_return"] == 10


class OldResetSignatureEnv(TrackingEnv):
    def reset(self):
        return np.zeros(1)


class OldResetResultEnv(TrackingEnv):
    def reset(self, **keywords):
        return super().reset(**keywords)[0]


class OldStepResultEnv(TrackingEnv):
    def step(self, action):
        return np.zeros(1), 0.0, False, {}


class WrongShapeEnv(TrackingEnv):
    observation_space = spaces.Box(-1, 1, (1, 1))


class LateWrongShapeEnv(TrackingEnv):
    def get_observation(self):
        return np.tile(super().get_observation(), 1 + (self.time == 5))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (OldResetSignatureEnv, "seed and options.*old Gym API"),
        (OldResetResultEnv, r"\(observation, info\).*old Gym API"),
        (OldStepResultEnv, "terminated, truncated.*old Gym API"),
        (WrongShapeEnv, r"shape is \(1,\), expected \(1, 1\)"),
        (LateWrongShapeEnv, r"shape is \(2,\), expected \(1,\)"),
        (lambda: wrappers.TransformReward(TrackingEnv(), lambda r: [r, r]), "one number"),
        (lambda: wrappers.NormalizeObservation(TrackingEnv()), "NormalizeObservation"),
        (lambda: wrappers.NormalizeReward(TrackingEnv()), "NormalizeReward"),
    ],
)
def test_defects_are_reported_before_training(factory, message):
    with pytest.raises(dn.InputError, match=message):
        train(factory, callback=lambda _: pytest.fail("Training started."))


class SpaceSamplingEnv(TrackingEnv):
    def __init__(self):
        self.action_space = spaces.Box(-1, 1, (1,))

    def compute_reward(self, action):
        return super().compute_reward(action + 0.1 * self.action_space.sample())


class DriftingSensorEnv(TrackingEnv):
    """Keeps state across `reset` that shows in observations, but not in rewards."""

    drift = 0.0

    def get_observation(self):
        self.drift += 0.01
        return super().get_observation() + self.drift


class RandomConstructorEnv(TrackingEnv):
    def __init__(self):
        self.bias = np.random.uniform(-0.2, 0.2)

    def compute_reward(self, action):
        return super().compute_reward(action + self.bias)


class RareGlobalRandomEnv(TrackingEnv):
    """Uses the global generator only after a saturated action, which random play never takes."""

    def initialize_state(self):
        self.saturated_count = 0

    def compute_reward(self, action):
        self.saturated_count += abs(action[0]) == 1
        return np.random.random() if self.saturated_count else super().compute_reward(action)


@pytest.mark.parametrize(
    "factory", [SpaceSamplingEnv, DriftingSensorEnv, RandomConstructorEnv, RareGlobalRandomEnv]
)
def test_a_score_depends_only_on_the_genome_and_the_seed(factory):
    toolbox = dn.make_toolbox("linear", make_environment(factory), processes=1, seed=0)
    population = toolbox.population(n=6)
    assert toolbox.map(toolbox.evaluate, population) == list(map(toolbox.evaluate, population))
    result = train(factory, **SHORT_RUN)
    assert_same_run(result, train(factory, **SHORT_RUN))
    assert make_environment(factory).play(result, 4).mean() == result.metrics["test_return"]


@pytest.mark.parametrize(
    ("space", "target", "tolerance"),
    [
        (spaces.MultiDiscrete([3, 4], np.int32), [2, 1], 0),
        (spaces.Box(0, np.inf, (1,), np.int32), [7], 0),
        (spaces.Box(-np.inf, np.inf, (1,), np.int64), [-3], 0),
        (spaces.Box(0, np.inf, (1,)), [100], 3),
        (spaces.Box(-np.inf, np.inf, (2,)), [0.3, -20], 1),
    ],
)
def test_loaded_policy_takes_valid_actions_of_the_right_magnitude(
    space, target, tolerance, tmp_path
):
    train(partial(ConstantTargetEnv, space, target), generations=30, out=tmp_path)
    (action,) = dn.load_run(tmp_path).predict([[0.0]])
    assert space.contains(action)
    assert np.abs(action - target).max() <= tolerance


def test_policy_is_rejected_on_other_action_bounds():
    result = train(TrackingEnv, **SHORT_RUN)
    other = make_environment(partial(ConstantTargetEnv, spaces.Box(0, 50, (1,)), [1]))
    with pytest.raises(dn.InputError, match="action bounds"):
        other.play(result)
    with pytest.raises(dn.InputError, match="action bounds"):
        dn.evolve(result.model, other, init="model", **SHORT_RUN)


@pytest.mark.parametrize("seed", [6, 11, 12])
def test_frozen_lake_is_solved(seed):
    environment = make_environment("FrozenLake-v1", is_slippery=False, max_episode_steps=20)
    options = {"seed": seed, "processes": 1}
    result = dn.evolve("linear", environment, callback=has_reached_goal, **options)
    assert result.metrics["test_return"] == 1


def has_reached_goal(state):
    return bool(state.logbook[-1]["validation_return"] == 1)


@pytest.mark.parametrize("limit", [2, 8])
def test_max_episode_steps_replaces_an_inner_time_limit(limit):
    environment = make_environment(lambda: wrappers.TimeLimit(CueEnv(), 4), max_episode_steps=limit)
    assert dn.evolve("linear", environment, **SHORT_RUN).metrics["test_return"] == limit


@pytest.mark.parametrize("failing_step", [None, 50, 2500])
def test_every_instance_is_closed(failing_step):
    open_instances, steps = set(), []

    class TrackedEnv(BoilerEnv):
        def __init__(self):
            open_instances.add(self)

        def step(self, action):
            steps.append(action)
            if len(steps) == failing_step:
                raise ZeroDivisionError
            return super().step(action)

        def close(self):
            open_instances.remove(self)

    environment = make_environment(TrackedEnv)
    if failing_step:
        with pytest.raises(ZeroDivisionError):
            dn.evolve("linear", environment, **SHORT_RUN)
    else:
        environment.play(dn.evolve("linear", environment, **SHORT_RUN), 2)
    assert not open_instances


@pytest.mark.slow
def test_every_instance_is_closed_in_worker_processes(tmp_path):
    class MarkerFileEnv(TrackingEnv):
        def __init__(self):
            self.marker = tmp_path / f"{os.getpid()}-{id(self)}.open"
            self.marker.touch()
            (tmp_path / f"{os.getpid()}.pid").touch()

        def close(self):
            self.marker.unlink()

    train(MarkerFileEnv, generations=2, processes=2)
    assert len([*tmp_path.glob("*.pid")]) > 1
    assert not [*tmp_path.glob("*.open")]


def test_factory_receives_render_mode_for_a_gif(tmp_path):
    class RenderedEnv(CueEnv):
        def __init__(self, render_mode=None):
            super().__init__()
            self.canvas = np.zeros((8, 8, 3), np.uint8) if render_mode == "rgb_array" else None

        def render(self):
            return self.canvas + 20 * self.time

    result = train(RenderedEnv, **SHORT_RUN)
    returns = make_environment(RenderedEnv).play(result, 2, gif=tmp_path / "episode.gif")
    assert returns.tolist() == [10, 10]
    with Image.open(tmp_path / "episode.gif") as animation:
        assert animation.n_frames == 11
    with pytest.raises(dn.InputError, match=r"render\(\) must return a uint8 image\.$"):
        make_environment(CueEnv).play(result, gif=tmp_path / "episode.gif")


@pytest.mark.parametrize("is_disabled", [True, False])
def test_disable_env_checker_is_passed_on(is_disabled):
    environment = dn.Environment("CartPole-v1", disable_env_checker=is_disabled)
    assert ("PassiveEnvChecker" not in str(environment.pool.create_instance())) == is_disabled


@pytest.mark.parametrize(
    ("shape", "channel_count"), [((10, 10, 6), 6), ((16, 4, 4), 16), ((4, 4, 3), 3), ((8, 8), 1)]
)
def test_cnn_finds_the_channel_axis(shape, channel_count):
    class GridEnv(TrackingEnv):
        steps, observation_space = 1, spaces.Box(-1, 1, shape, np.float64)

        def get_observation(self):
            return np.full(shape, super().get_observation()[0])

    toolbox = dn.make_toolbox("cnn", make_environment(GridEnv), hidden=[2], processes=1)
    policy = toolbox.to_model(toolbox.population(n=1)[0])
    (convolution,) = (layer for layer in policy.modules() if isinstance(layer, nn.Conv2d))
    assert convolution.in_channels == channel_count


def test_second_output_is_not_passed_back_as_an_option():
    class ActorCritic(nn.Linear):
        def forward(self, x, deterministic=True):
            assert deterministic is True
            return super().forward(x), x.sum(1)

    result = train(CueEnv, ActorCritic(1, 2), **SHORT_RUN)
    assert compute_mean_return(result, CueEnv()) == 10


def test_reset_method_that_reinitializes_weights_is_rejected():
    class ReinitializingNetwork(nn.Linear):
        def reset(self):
            nn.init.normal_(self.weight)

    with pytest.raises(dn.InputError, match=r"reset\(\).*changes the parameter weight"):
        train(CueEnv, ReinitializingNetwork(1, 2), **SHORT_RUN)
