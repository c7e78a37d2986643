"""Policies for environments."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from deap import algorithms, tools
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ALGORITHM_OPTIONS, assert_same_run, get_small_options, mark_slow, weights
from torch import nn

import deap_nets as dn

gymnasium = pytest.importorskip("gymnasium")

import environments  # noqa: E402
from environments import SHORT_RUN, compute_mean_return, make_environment  # noqa: E402
from gymnasium import spaces  # noqa: E402

from deap_nets.problems.control import actions as action_decoding  # noqa: E402
from deap_nets.problems.control.statistics import RunningStatistics  # noqa: E402

GRADIENT_ALGORITHMS = ("memetic", "baldwin", "nsga2-lamarck", "adam", "units")


def test_unscaled_units_and_asymmetric_bounds_need_no_settings(tmp_path):
    result = dn.evolve("linear", make_environment(), generations=40, processes=1, out=tmp_path)
    assert result.logbook[0]["validation_return"] < -100
    assert compute_mean_return(result, environments.BoilerEnv(), range(100, 110)) > -8
    assert result.metrics["test_return"] == pytest.approx(
        compute_mean_return(result, environments.BoilerEnv())
    )
    assert result.metrics["validation_return"] == max(result.logbook.select("validation_return"))
    raw = [[2.01e6, 0.01, 293.15], [0, 0.01, 293.15], [1e9, 0.01, np.nan]]
    actions = dn.load_run(tmp_path).predict(raw)
    assert actions.tolist() == result.model(torch.tensor(raw, dtype=torch.float64)).tolist()
    assert actions[1:].tolist() == [[45_000], [5_000]]
    with pytest.raises(dn.InputError, match="single observation in a list"):
        result.predict(raw[0])


def test_statistics_are_updated_and_saved_with_the_best_model():
    probed = dn.make_toolbox("linear", make_environment()).evaluator.problem.buffers["scale"][0]
    assert (
        dn.evolve("linear", make_environment(), algorithm="pso", **SHORT_RUN).model.scale[0]
        == probed
    )
    trained = dn.evolve("linear", make_environment(), **SHORT_RUN | {"generations": 15}).model
    assert trained.scale[0].item() != pytest.approx(probed, rel=0.01)
    diverged = dn.evolve(trained, make_environment(), init="model", mutation_size=100, **SHORT_RUN)
    assert diverged.metrics["best_generation"] == 0
    assert diverged.metrics["validation_return"] == diverged.logbook[0]["validation_return"]


def test_training_validation_and_test_seeds_are_disjoint_and_steps_are_counted():
    seeds = []

    class SeedRecordingEnv(environments.CueEnv):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    boundaries = []
    result = dn.evolve(
        "linear",
        make_environment(SeedRecordingEnv),
        callback=lambda _: boundaries.append(len(seeds)),
        **SHORT_RUN,
    )
    probed, run_seeds = 1 + 100 + 4 * 20, seeds[: boundaries[-1]]  # the check, then the probe
    assert result.metrics["environment_steps"] == 10 * (len(run_seeds) - probed)
    validation, test = set(run_seeds[-4:]), {seed for seed in seeds if seed < 2**29}
    second, third = (seeds[boundaries[n] : boundaries[n + 1]] for n in (0, 1))
    assert second[:8:2] == second[1::2]  # an antithetic pair shares its episode
    assert len({*second, *third}) == 8
    assert len(validation) == 4
    assert test == {0, 1, 2, 3}
    assert not test & set(run_seeds)
    assert not validation & {*second, *third, *seeds[:probed]}


@pytest.mark.parametrize(
    "name", mark_slow(ALGORITHM_OPTIONS, quick=["ars", "steady-state", "adam"])
)
def test_every_algorithm_resumes_exactly_or_requires_a_gradient(name, tmp_path):
    options = get_small_options(name, generations=4, batch_size=2, log_every=3, processes=1)
    if name in GRADIENT_ALGORITHMS:
        with pytest.raises(dn.InputError, match=r"needs a (gradient|data set)"):
            dn.evolve("linear", make_environment(), **options)
        return
    dn.evolve(
        "linear", make_environment(), out=tmp_path, callback=lambda s: s.generation == 2, **options
    )
    resumed = dn.resume(tmp_path, data=make_environment(), processes=1)
    whole = dn.evolve("linear", make_environment(), **options)
    assert_same_run(resumed, whole)
    assert resumed.metrics | {"seconds": 0} == whole.metrics | {"seconds": 0}
    assert whole.metrics["environment_steps"] >= 2 * 30 * whole.metrics["evaluations"]


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        (environments.BoilerEnv, "mlp"),
        (environments.GlobalRandomEnv, "linear"),
        (environments.IncompleteResetEnv, "linear"),
        (environments.RecallEnv, "rnn"),
    ],
)
def test_scores_are_independent_of_the_other_candidates(kind, model):
    toolbox = dn.make_toolbox(model, make_environment(kind), processes=1, batch_size=5, seed=0)
    population = toolbox.population(n=9)
    together = toolbox.map(toolbox.evaluate, population)
    assert together == [toolbox.evaluate(each) for each in population]
    assert len(set(together)) > 1


@pytest.mark.slow
def test_id_registered_in_main_gives_the_same_run_on_every_executor(tmp_path):
    script = f"""
import sys; sys.path.append({str(Path(__file__).parents[2])!r})
import gymnasium, environments, deap_nets as dn
from distributed import Client
from support import assert_same_run
class Mine(environments.BoilerEnv): pass
gymnasium.register("Mine-v0", "__main__:Mine")
run = lambda **options: dn.evolve("linear", dn.Environment("Mine-v0"), generations=3, **options)
one, two = run(processes=1), run(processes=2)
local = dict(protocol="tcp", host="127.0.0.1", dashboard_address=None)
local["scheduler_kwargs"] = dict(dashboard_address="127.0.0.1:0", dashboard=False)
with Client(processes=False, n_workers=3, **local) as client:
    three = run(client=client)
for other in (two, three):
    assert_same_run(one, other)
    assert all(one.metrics[k] == other.metrics[k] for k in ("environment_steps", "test_return"))
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        *((kind, "linear") for kind in ("discrete", "dict", "tuple", "image")),
        ("image", "cnn"),
        ("box", "heaviside"),
    ],
)
def test_every_kind_of_observation_is_learned_and_saved(kind, model, tmp_path):
    env = environments.CueEnv(kind)
    options = SHORT_RUN | {"generations": 4 if model == "linear" else 20}
    dn.evolve(model, make_environment(partial(environments.CueEnv, kind)), out=tmp_path, **options)
    result, observations = dn.load_run(tmp_path), [env.encode_cue(side) for side in (0, 1, 1)]
    assert result.predict(observations).tolist() == [5, 6, 6]
    utils, space = gymnasium.vector.utils, env.observation_space
    batch = utils.concatenate(space, observations, utils.create_empty_array(space, 3))
    assert result.predict(batch).tolist() == [5, 6, 6]


@pytest.mark.parametrize(
    "model", ["rnn", environments.StatefulNetwork, environments.RecurrentNetwork]
)
def test_recurrent_state_is_reset_between_episodes(model, tmp_path):
    model = model if model == "rnn" else model()
    options = SHORT_RUN | {"generations": 10, "batch_size": 4}
    dn.evolve(model, dn.Environment(environments.RecallEnv), out=tmp_path, **options)
    result = dn.load_run(tmp_path, model=None if model == "rnn" else model)
    assert compute_mean_return(result, environments.RecallEnv(), range(20)) == 1
    toolbox = dn.make_toolbox(model, make_environment(environments.RecallEnv))
    assert toolbox.evaluator.problem.runner.create_batch.chain is None


def test_numpy_batch_matches_module_batch_for_a_custom_network():
    model = environments.CustomNetwork()
    model.out.bias.requires_grad_(False)
    toolbox = dn.make_toolbox(model, make_environment(), processes=1)
    population, problem = toolbox.population(n=5), toolbox.evaluator.problem
    fast = toolbox.map(toolbox.evaluate, population)
    assert problem.runner.create_batch.chain
    problem.runner.create_batch.chain = None
    np.testing.assert_allclose(fast, toolbox.map(toolbox.evaluate, population), rtol=1e-4)


ACTION_SPACES = [
    spaces.Box(np.float32([0.1, -3, 2]), np.float32([0.7, np.inf, 2])),
    spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
    spaces.Box(3, 9, (2,), np.int32),
    spaces.Box(0, np.inf, (2,), np.int64),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -5]]),
    spaces.MultiBinary((2, 2)),
]


@given(st.sampled_from(ACTION_SPACES), st.data())
def test_any_outputs_give_a_valid_action_and_the_same_in_numpy_and_torch(space, data):
    count = action_decoding.count_outputs(space)
    limits = action_decoding.compute_action_limits(space)
    outputs = np.float32([data.draw(st.lists(st.floats(width=32), min_size=count, max_size=count))])
    (action,) = action_decoding.decode_actions(space, outputs, limits, np).astype(space.dtype)
    assert space.contains(action)
    tensors = torch.tensor(outputs), torch.tensor(limits)
    (torch_action,) = action_decoding.decode_actions(space, *tensors, torch)
    assert np.array_equal(action, torch_action.numpy().astype(space.dtype))


@given(st.integers(1, 19))
def test_merged_statistics_equal_those_of_all_rows(split):
    rows = np.random.default_rng(0).normal([1e6, 0], [1, 1e-3], (20, 2))
    merged = RunningStatistics.from_observations(rows[:split]).merge(
        RunningStatistics.from_observations(rows[split:])
    )
    np.testing.assert_allclose([merged.mean, merged.variance], [rows.mean(0), rows.var(0)], 1e-8)


def test_survival_bonus_is_subtracted_in_training_only():
    result = dn.evolve("linear", make_environment(environments.SurvivalBonusEnv), **SHORT_RUN)
    assert result.logbook[-1]["train_return"] == 40  # the bonus is the only reward
    result = dn.evolve(
        "linear", make_environment(environments.SurvivalBonusEnv, extra=0.25), **SHORT_RUN
    )
    assert result.logbook[-1]["train_return"] == 10
    assert {result.metrics[f"{split}_return"] for split in ("train", "validation", "test")} == {50}
    assert "survival bonus" in str(result)
    # The latest of tied models is returned, but a tie does not reset `patience`.
    assert result.metrics["best_generation"] == 4
    early_stopping = SHORT_RUN | {"generations": 50, "patience": 5}
    assert (
        dn.evolve(
            "linear", make_environment(environments.SurvivalBonusEnv), **early_stopping
        ).stopped
        == "patience"
    )


def test_warm_start_keeps_the_return_of_a_trained_policy(tmp_path):
    first = dn.evolve("linear", make_environment(), out=tmp_path, **SHORT_RUN)
    for model, extra in [
        (first.model, {"init": "model"}),
        ("linear", {"weights": tmp_path / "model.safetensors"}),
    ]:
        second = dn.evolve(model, make_environment(), **SHORT_RUN, **extra)
        started = second.logbook[0]["validation_return"]
        assert started == pytest.approx(first.metrics["validation_return"], rel=1e-3)


def test_pretrained_network_keeps_reading_raw_observations():
    network = nn.Linear(3, 1)
    network.load_state_dict(
        {"weight": torch.tensor([[-2.5e-5, 125, 0]]), "bias": torch.tensor([48.75])}
    )
    result = dn.evolve(network, make_environment(), init="model", **SHORT_RUN)
    assert result.logbook[0]["validation_return"] > -5


def test_stock_deap_loop_with_custom_operators_improves_a_policy(tmp_path):
    mutation = partial(tools.mutGaussian, mu=0, sigma=0.3, indpb=0.5)
    toolbox = dn.make_toolbox(
        "linear", make_environment(environments.CueEnv), mutation=mutation, seed=0
    )
    population, _ = algorithms.eaSimple(
        toolbox.population(n=10), toolbox, 0.5, 0.5, 3, verbose=False
    )
    best = toolbox.to_model(tools.selBest(population, 1)[0])
    assert make_environment(environments.CueEnv).play(best, 3).tolist() == [10, 10, 10]
    dn.evolve(toolbox, out=tmp_path, callback=lambda state: state.generation == 2, **SHORT_RUN)
    assert_same_run(dn.resume(tmp_path, toolbox=toolbox), dn.evolve(toolbox, **SHORT_RUN))


def test_pareto_front_members_are_policies():
    result = dn.evolve(
        "linear", make_environment(), objectives=["return", "sum-of-squares"], **SHORT_RUN
    )
    assert result.settings["algorithm"] == "nsga2"
    for member in result.front:
        size = weights(result.to_model(member)).square().sum().item()
        assert member.fitness.values[1] == pytest.approx(size, rel=1e-4)


def test_episode_length_is_always_limited():
    class EndlessEnv(environments.CueEnv):
        steps = np.inf

    result = dn.evolve("linear", make_environment(EndlessEnv, max_episode_steps=7), **SHORT_RUN)
    assert result.metrics["test_return"] == 7
    assert isinstance(
        make_environment(EndlessEnv).pool.create_instance(), gymnasium.wrappers.TimeLimit
    )


def test_invalid_arguments_raise_input_errors():
    shared = environments.BoilerEnv()
    for attempt, message in [
        (lambda: dn.Environment("CartPol-v1"), "Did you mean"),
        (lambda: dn.Environment("CartPole-v1", colour=1), "colour"),
        (lambda: dn.Environment(shared), "a function that makes"),
        (
            lambda: dn.evolve("linear", make_environment(lambda: shared)),
            "new environment each time",
        ),
        (lambda: dn.evolve(nn.Linear(3, 2), make_environment()), "into 1 outputs"),
        (lambda: dn.evolve("linear", make_environment(), objectives=["accuracy"]), "return"),
    ]:
        with pytest.raises(dn.InputError, match=message):
            attempt()


def test_train_resume_and_play_from_the_command_line(cli, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    flags = ("--generations", 1, "--population", 4, "--processes", 1, "--out", "run")
    assert cli("train", "--env", "CartPole-v1", *flags)[0] == 0
    assert Path("run/figures/curves-return.png").exists()
    assert cli("resume", "run", "--generations", 2, "--no-figures")[0] == 0
    status, output, _ = cli("play", "run", "--gif", "gifs/cart.gif")
    assert status == 0
    assert f"mean return {dn.load_run('run').metrics['test_return']:.6g} over 20" in output
    with Image.open("gifs/cart.gif") as animation:
        assert animation.n_frames > 3
    assert "spaces" in cli("play", "run", "--env", "Pendulum-v1")[2]
    assert "--env takes the place" in cli("train", "--env", "CartPole-v1", "--data", "digits")[2]

    config = json.loads(Path("run/config.json").read_text())
    config["data"]["source"]["source"] = "planted:CartPole-v1"
    Path("run/config.json").write_text(json.dumps(config))
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    assert all("--trust" in cli(command, "run")[2] for command in ("play", "resume"))
    assert not Path("ran").exists()
    assert cli("play", "run", "--trust", "--episodes", 1)[0] == 0
    assert Path("ran").exists()
