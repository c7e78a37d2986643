"""Exported files compute what their results do, in runtimes that know nothing of deap_nets."""

import subprocess
import sys
from collections import deque
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from environments import (
    SHORT_RUN,
    BoilerEnv,
    CueEnv,
    FixedLengthEnv,
    RecallEnv,
    StatefulNetwork,
    make_environment,
)
from gymnasium import spaces
from support import mark_slow
from torch import nn

import deap_nets as dn


class RandomObservationEnv(FixedLengthEnv):
    """Has any pair of spaces, and a reward that differs for each action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy(observation_space), action_space

    def initialize_state(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))

    def get_observation(self):
        return self.observation_space.sample()

    def compute_reward(self, action):
        return float(np.ravel(action) @ np.arange(1, np.size(action) + 1))


class SequenceNetwork(nn.Module):
    """Its state has the batch on axis 1, as the states of `nn.LSTM` and `nn.GRU` do."""

    def __init__(self, layer_class, layer_count):
        super().__init__()
        self.layers, self.out = layer_class(3, 5, layer_count, batch_first=True), nn.Linear(5, 1)

    def forward(self, x, state=None):
        outputs, state = self.layers(x.view(len(x), 1, -1), state)
        return self.out(outputs[:, 0]), state


class LearnedInitialStateNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(3, 4), nn.Linear(4, 1)
        self.initial_state = nn.Parameter(torch.ones(1, 4))

    def forward(self, x, state=None):
        state = self.cell(x, self.initial_state.expand(len(x), -1) if state is None else state)
        return self.out(state), state


class HistoryNetwork(nn.Module):
    """Calls `update(self, x)` to combine its input with a state that cannot be exported."""

    def __init__(self, update):
        super().__init__()
        self.out, self.update = nn.Linear(3, 1), update
        self.reset()

    def reset(self):
        self.step_count, self.frames, self.total = 0, deque(maxlen=2), torch.zeros(3)
        self.baseline = None

    def forward(self, x):
        return self.out(self.update(self, x))


def count_steps(network, x):
    network.step_count += 1
    return x * (network.step_count < 100)


def stack_frames(network, x):
    network.frames.append(x)
    return sum(network.frames)


def accumulate_over_batch(network, x):
    network.total += x.sum(dim=0)
    return x + network.total


def subtract_first_mean(network, x):
    network.baseline = x.mean(dim=0) if network.baseline is None else network.baseline
    return x - network.baseline


def load_exported(path):
    """Return a function from arrays to a list of arrays."""
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda *inputs: [each.numpy() for each in module(*map(torch.tensor, inputs))]
    session = onnxruntime.InferenceSession(path)
    names = [node.name for node in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def list_leaves(observation):
    if isinstance(observation, dict | tuple):
        parts = observation.values() if isinstance(observation, dict) else observation
        return [leaf for part in parts for leaf in list_leaves(part)]
    return [np.asarray(observation)]


def play_exported(path, signature, factory, episode_count):
    """Return the return of each episode. All episodes run as one batch."""
    run_model, envs = load_exported(path), [factory() for _ in range(episode_count)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    state = [
        np.zeros((episode_count, spec.shape[1]), spec.dtype)
        for spec in signature.inputs
        if spec.name == "state"
    ]
    returns = np.zeros(episode_count)
    for _ in range(envs[0].steps):
        inputs = map(np.stack, zip(*map(list_leaves, observations), strict=True))
        actions, *state = run_model(*inputs, *state)
        steps = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        observations = [step[0] for step in steps]
        returns += [step[1] for step in steps]
    return returns


def train_policy(model, factory, **options):
    environment = make_environment(factory)
    return environment, dn.evolve(model, environment, **SHORT_RUN | options)


NESTED_SPACE = spaces.Dict(
    [
        ("z", spaces.Box(-5, 5, (2, 2))),
        ("a", spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(2)])),
        ("b", spaces.Discrete(3, start=2)),
    ]
)
POLICIES = {
    "box actions": ("mlp", BoilerEnv),
    "images": ("cnn", partial(CueEnv, "image")),
    "nested observations, multi-discrete actions": (
        "heaviside",
        partial(RandomObservationEnv, NESTED_SPACE, spaces.MultiDiscrete([3, 2], start=[1, -4])),
    ),
    "rnn, multi-binary actions": (
        "rnn",
        partial(RandomObservationEnv, spaces.Box(0, 1, ()), spaces.MultiBinary(3)),
    ),
    "integer box actions": (
        "linear",
        partial(RandomObservationEnv, spaces.Box(0, 1, (2,)), spaces.Box(-3, 9, (2, 2), np.int16)),
    ),
    "state on self": (StatefulNetwork, RecallEnv),
    "lstm": (partial(SequenceNetwork, nn.LSTM, 1), BoilerEnv),
    "gru": (partial(SequenceNetwork, nn.GRU, 2), BoilerEnv),
}


@pytest.mark.parametrize("name", mark_slow(POLICIES, quick=["box actions", "gru"]))
def test_an_exported_policy_earns_the_returns_of_play(name, tmp_path):
    model, factory = POLICIES[name]
    model = model if isinstance(model, str) else model()
    environment, result = train_policy(model, factory, generations=2)
    path = tmp_path / ("policy.pt2" if name == "gru" else "policy.onnx")
    signature = result.export_model(path)
    expected = environment.play(result, episodes=6)
    np.testing.assert_allclose(play_exported(path, signature, factory, 6), expected, rtol=1e-3)


@pytest.fixture(scope="module")
def recurrent_policy(tmp_path_factory):
    """A run directory on CartPole-v1, its environment and its ONNX file."""
    directory = tmp_path_factory.mktemp("export")
    environment = dn.Environment("CartPole-v1", validation_seeds=2, test_seeds=2)
    dn.evolve("rnn", environment, out=directory / "run", **SHORT_RUN)
    result = dn.load_run(directory / "run")
    result.export_model(directory / "policy.onnx")
    return environment, result, directory / "policy.onnx"


def test_a_recurrent_policy_runs_without_deap_nets_or_torch(recurrent_policy):
    environment, result, path = recurrent_policy
    code = """
import sys
sys.modules["deap_nets"] = sys.modules["torch"] = None
import gymnasium, numpy, onnxruntime
session, env = onnxruntime.InferenceSession(sys.argv[1]), gymnasium.make("CartPole-v1")
for seed in range(5):
    observation, _ = env.reset(seed=seed)
    state = numpy.zeros((1, session.get_inputs()[1].shape[1]), numpy.float32)
    total, is_done = 0, False
    while not is_done:
        feed = {"observation": observation[None], "state": state}
        action, state = session.run(["action", "next_state"], feed)
        observation, reward, terminated, truncated, _ = env.step(action[0])
        total, is_done = total + reward, terminated or truncated
    print(total)
"""
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert list(map(float, output.split())) == environment.play(result, episodes=5).tolist()


def test_a_row_of_zeros_restarts_only_that_row(recurrent_policy):
    run_model = load_exported(recurrent_policy[2])
    observations = np.full((2, 4), 0.05, np.float32)
    _, first_state = run_model(observations, np.zeros((2, 17), np.float32))
    _, second_state = run_model(observations, first_state * np.float32([[0], [1]]))
    np.testing.assert_array_equal(second_state[0], first_state[0])
    assert not np.allclose(second_state[1], first_state[1])


def test_the_file_describes_itself_and_holds_no_local_path(recurrent_policy):
    path = recurrent_policy[2]
    session = onnxruntime.InferenceSession(path)
    assert [node.shape for node in session.get_inputs()] == [["batch", 4], ["batch", 17]]
    assert "state: float32 (batch, 17)" in session.get_modelmeta().description
    assert str(Path(dn.__file__).parent).encode() not in path.read_bytes()


def test_non_finite_observations_give_the_actions_of_predict(tmp_path):
    _, result = train_policy("linear", BoilerEnv)
    result.export_model(tmp_path / "policy.onnx")
    observations = np.array([[np.nan, 0.01, 293.15], [np.inf, np.nan, 293.15], [2e6, -np.inf, 0]])
    (actions,) = load_exported(tmp_path / "policy.onnx")(observations)
    np.testing.assert_allclose(actions, result.predict(observations), rtol=1e-5)


@pytest.mark.parametrize(
    ("update", "attribute"),
    [
        (count_steps, "step_count"),
        (stack_frames, "frames"),
        (accumulate_over_batch, "total"),
        (subtract_first_mean, "baseline"),
    ],
)
def test_state_that_cannot_be_exported_is_an_error(update, attribute, tmp_path):
    _, result = train_policy(HistoryNetwork(update), BoilerEnv, generations=1)
    with pytest.raises(dn.InputError, match=f"attribute '{attribute}'"):
        result.export_model(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_failed_verification_keeps_the_previous_file(tmp_path):
    model = HistoryNetwork(lambda _, x: x + torch.randn_like(x))
    result = dn.evolve(model, dn.BlackBox(lambda m: m(torch.ones(1, 3)).sum()), **SHORT_RUN)
    path = tmp_path / "model.pt2"
    path.write_text("previous")
    with pytest.raises(dn.InputError, match="differs from the model"):
        result.export_model(path)
    assert path.read_text() == "previous"


def test_an_export_changes_neither_the_policy_nor_the_random_generator(tmp_path):
    _, result = train_policy("rnn", BoilerEnv, generations=1)
    result.predict([[2e6, 0.01, 293.15]])
    state, generator_state = result.model.state.clone(), torch.get_rng_state()
    result.export_model(tmp_path / "policy.pt2")
    assert torch.equal(result.model.state, state)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_the_model_of_a_black_box_keeps_its_state(tmp_path):
    def compute_score(model):
        return model(torch.ones(1, 3))[0].sum()

    result = dn.evolve(LearnedInitialStateNetwork(), dn.BlackBox(compute_score), **SHORT_RUN)
    result.export_model(tmp_path / "model.pt2", torch.randn(4, 3))
    run_model = load_exported(tmp_path / "model.pt2")
    state, exported_state = None, np.zeros((2, 5), np.float32)
    for x in torch.randn(3, 2, 3):
        expected, state = result.model(x, state)
        outputs, exported_state = run_model(x.numpy(), exported_state)
        np.testing.assert_allclose(outputs, expected.detach(), atol=1e-5)


def test_a_parameter_that_may_be_a_state_is_not_omitted_silently(tmp_path):
    x, state = torch.randn(2, 3), torch.randn(2, 4)
    result = dn.evolve(nn.GRUCell(3, 4), dn.BlackBox(lambda m: m(x, m(x)).sum()), **SHORT_RUN)
    with pytest.raises(dn.InputError, match=r"example_inputs=\(x, hx\)"):
        result.export_model(tmp_path / "model.pt2")
    result.export_model(tmp_path / "model.pt2", (x, state))
    (outputs,) = load_exported(tmp_path / "model.pt2")(x.numpy(), state.numpy())
    np.testing.assert_allclose(outputs, result.model(x, state).detach(), atol=1e-5)


class ReinitializingLinear(nn.Linear):
    def reset(self):
        self.reset_parameters()


class SizedResetLinear(nn.Linear):
    def reset(self, row_count):
        raise NotImplementedError


@pytest.mark.parametrize("layer_class", [ReinitializingLinear, SizedResetLinear])
def test_a_reset_method_does_not_erase_the_weights_of_a_black_box(layer_class, tmp_path):
    x = torch.randn(2, 3)
    result = dn.evolve(layer_class(3, 1), dn.BlackBox(lambda m: m(x).sum()), **SHORT_RUN)
    result.export_model(tmp_path / "model.pt2")
    (outputs,) = load_exported(tmp_path / "model.pt2")(x.numpy())
    np.testing.assert_allclose(outputs, result.predict(x), atol=1e-5)


def test_a_convolutional_model_of_a_black_box_needs_example_inputs(tmp_path):
    x = torch.randn(2, 1, 5, 5)
    result = dn.evolve(nn.Conv2d(1, 2, 3), dn.BlackBox(lambda m: m(x).sum()), **SHORT_RUN)
    with pytest.raises(dn.InputError, match="example_inputs"):
        result.export_model(tmp_path / "model.onnx")
    result.export_model(tmp_path / "model.onnx", x[:1].double().numpy())
    (outputs,) = load_exported(tmp_path / "model.onnx")(x.numpy())
    np.testing.assert_allclose(outputs, result.predict(x), atol=1e-5)


def test_an_image_classifier_takes_raw_pixels(digits, tmp_path):
    result = dn.evolve("cnn", digits, generations=3, population=8)
    signature = result.export_model(tmp_path / "digits.onnx")
    pixels = np.random.default_rng(0).integers(0, 17, (9, 8, 8, 1)).astype(np.float32)
    indices, probabilities = load_exported(tmp_path / "digits.onnx")(pixels)
    assert np.array(result.classes)[indices].tolist() == result.predict(pixels).tolist()
    np.testing.assert_allclose(probabilities, result.predict_proba(pixels), atol=1e-5)
    assert "float32 (batch, 8, 8, 1). Pixels from 0 to 16" in str(signature)


def test_a_regression_on_a_table_takes_raw_columns(tmp_path):
    rng = np.random.default_rng(0)
    seconds = rng.integers(1.5e9, 1.6e9, 300)
    table = pd.DataFrame(
        {
            "area": np.where(rng.random(300) < 0.2, np.nan, rng.normal(80, 20, 300)),
            "city": rng.choice(np.array(["Oslo", "Bern", "Rome", None]), 300),
            "sold": pd.to_datetime(seconds, unit="s"),
            "price": rng.normal(3e5, 1e4, 300),
        }
    )
    data = dn.load_data(table, target="price")
    model = nn.Linear(data.shape[0], 1)
    result = dn.evolve(model, data, generations=1, population=4, init="model")
    signature = result.export_model(tmp_path / "price.onnx")
    cities = result.transform.categories["city"]
    table.loc[0, "city"] = "Lima"
    indices = table["city"].map({"Lima": -1} | {city: cities.index(city) for city in cities})
    columns = np.column_stack([table["area"], seconds / 86_400, indices])
    (predictions,) = load_exported(tmp_path / "price.onnx")(columns)
    np.testing.assert_allclose(predictions, result.predict(table), rtol=1e-6)
    assert all(text in str(signature) for text in ("0 area", "1 sold: days", "2 city", "Oslo"))


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 1)

    def forward(self, tokens):
        return {"logits": self.embedding(tokens).mean(dim=1)}


class TwoInputClassifier(TokenClassifier):
    def forward(self, tokens, offsets):
        return (super().forward(tokens)["logits"] + offsets).sigmoid()


def test_a_token_classifier_takes_any_length(tmp_path):
    tokens = torch.randint(9, (60, 5))
    data = dn.load_data((tokens, torch.arange(60) % 2))
    result = dn.evolve(TokenClassifier(), data, generations=2, population=4)
    signature = result.export_model(tmp_path / "tokens.onnx")
    _, probabilities = load_exported(tmp_path / "tokens.onnx")(tokens[:, :3].numpy())
    np.testing.assert_allclose(probabilities, result.predict_proba(tokens[:, :3]), atol=1e-6)
    assert signature.inputs[0].shape == ("batch", "length")


def test_a_multilabel_classifier_with_several_inputs(tmp_path):
    x = {"tokens": torch.randint(9, (60, 5)), "offsets": torch.randn(60, 3)}
    data = dn.load_data((x, torch.randint(2, (60, 3))))
    result = dn.evolve(TwoInputClassifier(), data, generations=2, population=4)
    signature = result.export_model(tmp_path / "labels.pt2")
    labels, probabilities = load_exported(tmp_path / "labels.pt2")(*(v.numpy() for v in x.values()))
    np.testing.assert_array_equal(labels, result.predict(x))
    np.testing.assert_allclose(probabilities, result.predict_proba(x), atol=1e-6)
    assert [spec.name for spec in signature.inputs] == ["input.tokens", "input.offsets"]


def test_standardized_arrays_are_taken_in_their_raw_units(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal([1.7e9, 0], [10, 1e-3], (80, 2)), rng.normal(50, 5, (80, 2))
    np.savez(tmp_path / "data.npz", x=x, y=y)
    result = dn.evolve("linear", dn.load_data(tmp_path / "data.npz"), generations=2, population=4)
    result.export_model(tmp_path / "model.pt2")
    (predictions,) = load_exported(tmp_path / "model.pt2")(x)
    np.testing.assert_allclose(predictions, result.predict(x), rtol=1e-6)


def test_an_unknown_suffix_and_superfluous_example_inputs_are_errors(recurrent_policy, tmp_path):
    result = recurrent_policy[1]
    with pytest.raises(dn.InputError, match=r"\.onnx or \.pt2"):
        result.export_model(tmp_path / "policy.pt")
    with pytest.raises(dn.InputError, match="example_inputs"):
        result.export_model(tmp_path / "policy.pt2", torch.ones(1, 4))
