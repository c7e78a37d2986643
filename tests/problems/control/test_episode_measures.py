"""Measures that a function computes from an environment's episodes."""

import numpy as np
import pytest

import deap_nets as dn

gymnasium = pytest.importorskip("gymnasium")

RANGES = [(-1, 1), (0, 30)]


def test_measure_function_receives_whole_episodes():
    episodes = []

    def record_episode(episode):
        episodes.append(episode)
        return episode.observations[-1, 0], len(episode.rewards)

    options = {"measures": record_episode, "measure_ranges": RANGES, "max_episode_steps": 30}
    cart = dn.Environment("CartPole-v1", validation_seeds=2, test_seeds=2, **options)
    dn.evolve("linear", cart, algorithm="ars", population=4, generations=1, processes=1)
    env = gymnasium.make("CartPole-v1", max_episode_steps=30).unwrapped
    assert len(episodes) > 4
    for observations, actions, rewards in episodes:
        env.reset()
        env.state = observations[0].astype(float)
        steps = [env.step(action) for action in actions]
        np.testing.assert_allclose(observations[1:], [step[0] for step in steps], atol=1e-4)
        assert rewards.tolist() == [step[1] for step in steps]
        assert steps[-1][2] or len(steps) == 30


def test_wrong_measure_count_is_rejected():
    cart = dn.Environment("CartPole-v1", measures=lambda _: [1, 2, 3], measure_ranges=RANGES)
    with pytest.raises(dn.InputError, match="must return 2 numbers"):
        dn.evolve("linear", cart, algorithm="ars", generations=1, processes=1)


@pytest.mark.parametrize("options", [{"measures": len}, {"measure_ranges": RANGES}])
def test_measures_and_ranges_are_required_together(options):
    with pytest.raises(dn.InputError, match="must be given together"):
        dn.Environment("CartPole-v1", **options)
