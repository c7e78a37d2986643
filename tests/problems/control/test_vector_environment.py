"""Policies for vector environments."""

from functools import partial

import numpy as np
import pytest
from deap import algorithms
from PIL import Image
from support import ALGORITHM_OPTIONS, assert_same_run, get_small_options
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import deap_nets as dn
from deap_nets.cli import main

gymnasium = pytest.importorskip("gymnasium")

import environments  # noqa: E402
from environments import make_environment  # noqa: E402
from gymnasium.vector import AutoresetMode, SyncVectorEnv  # noqa: E402
from gymnasium.wrappers.vector import NormalizeObservation, NumpyToTorch  # noqa: E402
from vector_environments import TargetEnv  # noqa: E402

from deap_nets.problems.control import backend  # noqa: E402

SHORT_RUN = {"population": 8, "generations": 3, "log_every": 1}
GRADIENT_ALGORITHMS = ("memetic", "baldwin", "nsga2-lamarck", "adam", "units")
make_cart_pole = partial(gymnasium.make, "CartPole-v1", max_episode_steps=30)


def make_vector_environment(factory=TargetEnv, **keywords):
    return make_environment(factory, vectorized=True, **keywords)


def vectorize(factory, mode=AutoresetMode.NEXT_STEP, uses_tensors=False, **keywords):
    """Return an `Environment` whose rows are instances of a single environment."""

    def make_env(num_envs):
        env = SyncVectorEnv([factory] * num_envs, autoreset_mode=mode)
        return NumpyToTorch(env) if uses_tensors else env

    return make_vector_environment(make_env, **keywords)


def validate_population(toolbox, population):
    with toolbox.evaluator.use_batch("validation"):
        return list(toolbox.map(toolbox.evaluate, population))


def assert_scores_match_single_episodes(model, factory, vector_env):
    """Compare each candidate's score with episodes of its own policy in a single environment."""
    single_env = make_environment(factory)
    policy = dn.evolve(model, single_env, population=4, generations=1, processes=1).model
    toolboxes = [dn.make_toolbox(policy, env) for env in (vector_env, single_env)]
    generator, population = np.random.default_rng(0), toolboxes[0].population(6)
    for individual in population:
        individual[:] = generator.normal(0, 0.5, len(individual))
    actual, expected = (validate_population(toolbox, population) for toolbox in toolboxes)
    assert len(set(expected)) > 1
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    np.testing.assert_allclose(vector_env.play(policy, 5), single_env.play(policy, 5), rtol=1e-6)


@pytest.mark.parametrize(
    ("mode", "uses_tensors"),
    [*((mode, False) for mode in AutoresetMode), (AutoresetMode.DISABLED, True)],
)
def test_scores_match_single_episodes_in_each_autoreset_mode(mode, uses_tensors):
    vector_env = vectorize(make_cart_pole, mode, uses_tensors)
    assert_scores_match_single_episodes("linear", make_cart_pole, vector_env)


@pytest.mark.parametrize(
    ("model", "factory"),
    [
        ("mlp", environments.BoilerEnv),
        (environments.CustomNetwork, environments.BoilerEnv),
        ("heaviside", partial(environments.CueEnv, "dict")),
        ("linear", partial(environments.CueEnv, "tuple")),
        ("linear", partial(environments.CueEnv, "discrete")),
        ("cnn", partial(environments.CueEnv, "image")),
        ("rnn", make_cart_pole),
        (environments.StatefulNetwork, environments.CueEnv),
        (environments.RecurrentNetwork, environments.CueEnv),
    ],
)
def test_scores_match_single_episodes_for_each_model_and_space(model, factory):
    model = model if isinstance(model, str) else model()
    assert_scores_match_single_episodes(model, factory, vectorize(factory, uses_tensors=True))


def test_tensor_environment_is_learned_saved_and_recorded(tmp_path):
    env = make_vector_environment()
    dn.evolve("linear", env, population=32, generations=40, out=tmp_path)
    result = dn.load_run(tmp_path)
    assert -0.1 < result.metrics["test_return"] <= 0  # a finished row's rewards are 1000
    assert "nan_observations" not in result.metrics  # only finished rows observe NaN
    returns = env.play(result, 4, gif=tmp_path / "episode.gif")
    assert returns.mean() == pytest.approx(result.metrics["test_return"])
    with Image.open(tmp_path / "episode.gif") as animation:
        assert 5 <= animation.n_frames <= 9


def test_id_sets_the_population_and_resumes_from_its_directory(tmp_path):
    env = dn.Environment("CartPole-v1", vectorized=True, num_envs=64, max_episode_steps=60)
    whole = dn.evolve("linear", env, generations=6)
    assert whole.settings["population"] == 64
    assert whole.metrics["test_return"] == 60
    dn.evolve("linear", env, generations=6, out=tmp_path, callback=lambda s: s.generation == 2)
    assert_same_run(dn.resume(tmp_path), whole)


@pytest.mark.parametrize("name", sorted(set(ALGORITHM_OPTIONS) - set(GRADIENT_ALGORITHMS)))
def test_every_algorithm_resumes_exactly(name, tmp_path):
    options = get_small_options(name, generations=3, batch_size=2, log_every=1)
    env = make_vector_environment()
    dn.evolve("linear", env, out=tmp_path, callback=lambda s: s.generation == 1, **options)
    assert_same_run(dn.resume(tmp_path, data=env), dn.evolve("linear", env, **options))


def test_toolbox_runs_under_a_stock_loop():
    toolbox = dn.make_toolbox("linear", make_vector_environment())
    population = toolbox.population(30)
    before = np.median(list(toolbox.map(toolbox.evaluate, population)))
    algorithms.eaMuPlusLambda(population, toolbox, 30, 30, 0.3, 0.7, 10, verbose=False)
    assert np.median([each.fitness.values for each in population]) > before / 2


def test_factory_of_a_fixed_size_is_padded_and_split():
    sizes = []

    class CountedEnv(TargetEnv):
        def reset(self, **keywords):
            sizes.append(self.num_envs)
            return super().reset(**keywords)

    env = make_vector_environment(lambda: CountedEnv(9))
    result = dn.evolve("linear", env, generations=2)
    assert result.settings["population"] == 8  # the ninth row evaluates the mean
    assert len(env.play(result, 20)) == 20
    assert set(sizes) == {9}


def test_reset_that_requires_a_seed_is_not_called_with_a_mask():
    class SeededEnv(TargetEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=int(seed))

    actual = dn.evolve("linear", make_vector_environment(SeededEnv), **SHORT_RUN)
    assert_same_run(actual, dn.evolve("linear", make_vector_environment(), **SHORT_RUN))


def test_nan_is_replaced_and_counted():
    class FaultyEnv(TargetEnv):
        def step(self, actions):
            assert not actions.isnan().any()
            observations, rewards, *rest = super().step(actions)
            if self.time_step == 2:
                observations[:, 0] = rewards[:] = np.nan
            return observations, rewards, *rest

    metrics = dn.evolve("linear", make_vector_environment(FaultyEnv), **SHORT_RUN).metrics
    assert metrics["nan_observations"] == metrics["nan_rewards"] > metrics["evaluations"]
    assert np.isfinite([metrics["validation_return"], metrics["test_return"]]).all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_measure_function_receives_the_episodes_of_a_single_environment(mode):
    def record_last_episode(create_environment):
        episodes = []
        options = {"measures": lambda e: episodes.append(e) or 0, "measure_ranges": [(0, 1)]}
        toolbox = dn.make_toolbox(policy, create_environment(make_cart_pole, **options))
        individual = toolbox.individual()
        individual[:] = np.linspace(1, -1, len(individual))
        validate_population(toolbox, [individual])
        return episodes[-1]

    policy = dn.evolve("linear", make_environment(make_cart_pole), processes=1, **SHORT_RUN).model
    actual = record_last_episode(partial(vectorize, mode=mode))
    assert len(actual.rewards) < 30
    np.testing.assert_equal(tuple(actual), tuple(record_last_episode(make_environment)))


def test_rollout_on_a_device_rarely_waits_for_the_host(monkeypatch):
    class HostReadCounter(TorchDispatchMode):
        read_count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.read_count += any(name in str(function) for name in reading_operators)
            return function(*args, **kwargs or {})

    reading_operators = ("_local_scalar_dense", "is_nonzero", "aten.equal", "aten.nonzero")
    model, results = nn.Sequential(nn.Linear(2, 4), nn.SiLU(), nn.Linear(4, 1)), []
    for host_device_types in [("cpu",), ()]:
        monkeypatch.setattr(backend, "HOST_DEVICE_TYPES", host_device_types)
        toolbox = dn.make_toolbox(model, make_vector_environment(max_length=100), init="model")
        population = toolbox.population(8)
        validate_population(toolbox, population)  # selects the path of the forward pass
        with HostReadCounter() as counter:
            scores = validate_population(toolbox, population)
        results.append((scores[0], counter.read_count))
    (host_score, host_reads), (device_score, device_reads) = results
    assert device_score == host_score
    assert device_reads < 15 < 100 < host_reads


class PlainSimulator:
    def __init__(self, num_envs=1):
        self.num_envs = num_envs

    def reset(self): ...
    def step(self, actions): ...


class ColumnRewardEnv(TargetEnv):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, rewards[:, None], *rest


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (TargetEnv, {}, "pass vectorized=True"),
        (lambda: TargetEnv(4), {}, "vectorized=True"),
        (TargetEnv(4), {"vectorized": True}, r"make_env\(num_envs\) returns a new instance"),
        ("CartPole-v1", {"num_envs": 4}, "pass vectorized=True"),
        (PlainSimulator, {}, "must derive from gymnasium.Env"),
        (PlainSimulator, {"vectorized": True}, "must derive from gymnasium.vector.VectorEnv"),
        (ColumnRewardEnv, {"vectorized": True}, r"rewards of shape \(num_envs,\)"),
        (TargetEnv, {"vectorized": True, "num_envs": 0}, "num_envs must be"),
    ],
)
def test_unusable_environment_is_rejected_with_advice(env, options, message):
    with pytest.raises(dn.InputError, match=message):
        dn.Environment(env, **options)


def test_running_normalization_is_rejected():
    def make_env(num_envs):
        return NormalizeObservation(gymnasium.make_vec("CartPole-v1", num_envs))

    with pytest.raises(dn.InputError, match="Remove the NormalizeObservation wrapper"):
        dn.evolve("linear", make_vector_environment(make_env), **SHORT_RUN)


def test_network_for_a_single_row_is_rejected_before_training():
    model = nn.Sequential(nn.Flatten(0), nn.Linear(2, 1))
    with pytest.raises(dn.InputError, match="must accept a batch"):
        dn.evolve(model, make_vector_environment(), **SHORT_RUN)


def test_command_line_trains_and_plays(tmp_path, capsys):
    main(f"train --env CartPole-v1 --vectorized --generations 1 --out {tmp_path}".split())
    capsys.readouterr()
    main(["play", str(tmp_path)])
    result = dn.load_run(tmp_path)
    assert result.settings["population"] >= 256
    assert f"mean return {result.metrics['test_return']:.6g} " in capsys.readouterr().out
