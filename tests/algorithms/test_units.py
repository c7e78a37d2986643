"""Node perturbation: its gradient estimate against autograd, and the models that it trains."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_run, compute_plain_loss, mark_slow, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import FLAT, IMAGE, MODELS, Custom, dense, random_data

import deap_nets as dn
from deap_nets.algorithms.units import NodePerturbation
from deap_nets.config import Config
from deap_nets.forward.pooling import max_pool
from deap_nets.genomes.adam_step import ScaledAdam
from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.directions import HadamardDirections
from deap_nets.genomes.layout import Layout
from deap_nets.problems.supervised import gradient_estimation, noise_scales
from deap_nets.problems.supervised.problem import SupervisedProblem

ALL_ROWS = None, slice(None)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class IntegrateAndFire(nn.Module):
    """Each layer is called once a time step, and the state is sized from the input."""

    def __init__(self, fire, inputs=6, outputs=3, hidden=8):
        super().__init__()
        self.a, self.b, self.fire = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs), fire

    def forward(self, x):
        charge, total = torch.zeros(len(x), self.a.out_features), 0
        for _ in range(3):
            charge = 0.9 * charge + self.a(x.flatten(1))
            spikes = self.fire(charge - 1)
            charge, total = charge - spikes, total + self.b(spikes)
        return total


def in_place_skip(model, x):
    x = x.tanh()
    x += model.a(x.clone())
    return model.b(x)


def create_conv_model(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


def create_custom_case(forward):
    return partial(Custom, forward), FLAT


def stack_with_squares(x, axis):
    return torch.stack([x, x.square()], axis)


class SequenceModel(nn.Module):
    """Applies `run(layer, x)` to sequences of 4 features, and classifies the mean over steps."""

    def __init__(self, create_layer, run):
        super().__init__()
        self.layer, self.run, self.head = create_layer(), run, nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.run(self.layer, x).tanh().mean(dim=1))


def create_sequence_case(create_layer, run):
    return partial(SequenceModel, create_layer, run), (3, 4)


def to_tokens(x):
    return (x.abs() * 3).long().clamp(max=4)


# A model, its input shape, and the parameters that no layer covers. `Custom.gain` is unused.
EDGE_CASES = {
    "time steps": (partial(IntegrateAndFire, torch.sigmoid), FLAT, []),
    "in place": (*create_custom_case(in_place_skip), ["gain"]),
    "time first": (
        *create_custom_case(lambda m, x: m.b(m.a(stack_with_squares(x, 0)).tanh()).sum(0)),
        ["gain"],
    ),
    "time in rows": (
        *create_custom_case(
            lambda m, x: m.b(
                m.a(stack_with_squares(x, 1).view(-1, 6)).tanh().view(len(x), 2, 6).sum(1)
            )
        ),
        ["gain"],
    ),
    "rows in time": (
        *create_custom_case(
            lambda m, x: m.b(m.a(stack_with_squares(x, 0).view(-1, 6)).tanh().view(2, -1, 6).sum(0))
        ),
        ["gain", "a.weight", "a.bias"],
    ),
    "functional": (
        *create_custom_case(lambda m, x: m.b(F.linear(x, m.a.weight, bias=m.a.bias).sin())),
        ["gain"],
    ),
    "weights read twice": (
        *create_custom_case(lambda m, x: m.b(m.a(x) @ m.a.weight)),
        ["gain", "a.weight"],
    ),
    "computed weights": (
        *create_custom_case(lambda m, x: m.b(F.linear(x, m.a.weight.tanh(), m.a.bias))),
        ["gain", "a.weight", "a.bias"],
    ),
    "centres its units": (
        *create_custom_case(lambda m, x: m.b(m.a(x).tanh() - m.a(x).tanh().mean(0))),
        ["gain", "a.weight", "a.bias"],
    ),
    "lstm": (
        *create_sequence_case(partial(nn.LSTM, 4, 4, batch_first=True), lambda m, x: m(x)[0]),
        [],
    ),
    "bidirectional gru": (
        *create_sequence_case(
            partial(nn.GRU, 4, 2, batch_first=True, bidirectional=True), lambda m, x: m(x)[0]
        ),
        [],
    ),
    "transformer": (
        *create_sequence_case(
            partial(nn.TransformerEncoderLayer, 4, 2, 8, activation="gelu", batch_first=True),
            lambda m, x: m(x),
        ),
        ["layer.norm1.weight", "layer.norm1.bias", "layer.norm2.weight", "layer.norm2.bias"],
    ),
    "embedding": (
        *create_sequence_case(partial(nn.Embedding, 5, 4), lambda m, x: m(to_tokens(x[..., 0]))),
        [],
    ),
    "embedding bag": (
        *create_sequence_case(
            partial(nn.EmbeddingBag, 5, 4, padding_idx=0),
            lambda m, x: m(to_tokens(x[..., 0]))[:, None],
        ),
        [],
    ),
    "sliced positional encoding": (
        *create_sequence_case(partial(nn.Embedding, 5, 4), lambda m, x: x + m.weight[1:4]),
        [],
    ),
    "strided": (lambda: create_conv_model(nn.Conv2d(2, 3, (4, 3), (3, 2), 1, (1, 2))), IMAGE, []),
    "same": (lambda: create_conv_model(nn.Conv2d(2, 3, 7, padding="same")), IMAGE, []),
    "more units than weights": (
        lambda: create_conv_model(nn.Conv2d(2, 3, 2)),
        IMAGE,
        ["0.weight", "0.bias"],
    ),
}


def create_problem(make, shape):
    torch.manual_seed(0)
    model, data = make().eval(), random_data(shape, rows=12)
    return SupervisedProblem(model, data, Config()), model, data


@pytest.mark.parametrize(
    "case", [*MODELS.values(), *EDGE_CASES.values()], ids=[*MODELS, *EDGE_CASES]
)
def test_estimate_matches_autograd_with_enough_directions(case, monkeypatch):
    # Smaller noise crosses fewer kinks, but is lost to rounding in a mean over a whole image.
    sigma = 3e-3 if case is EDGE_CASES["same"] else 3e-4
    monkeypatch.setattr(noise_scales, "FINITE_DIFFERENCE_SIGMA", sigma)
    problem, model, data = create_problem(*case[:2])
    network = gradient_estimation.get_unit_network(problem)
    is_nonsmooth = [False] * (len(network.layers) + bool(network.uncovered_names))
    direction_counts = noise_scales.count_group_directions(network, 10_000, is_nonsmooth)
    group_noise = list(map(noise_scales.GroupNoise, direction_counts))
    estimate = gradient_estimation.estimate_block(
        problem, problem.layout.read(model), ALL_ROWS, group_noise, seed=0
    )
    loss = F.cross_entropy(model(data.train.x.clone()), data.train.y, reduction="sum")
    evolving = map(model.get_parameter, problem.layout.shapes)
    parts = torch.autograd.grad(loss, list(evolving), materialize_grads=True)
    expected = torch.cat([part.flatten() for part in parts])
    assert (estimate.gradient - expected).norm() < 0.05 * expected.norm()
    assert estimate.score_sum == pytest.approx(loss.item(), rel=1e-5)


def test_the_errors_of_a_sequence_layers_rows_cancel():
    model = SequenceModel(partial(nn.Linear, 4, 4), lambda layer, x: layer(x))
    # Similar rows have similar gradients, so only their noise can make their errors differ.
    x, y = torch.randn(16, 4) + 0.1 * torch.randn(256, 16, 4), torch.zeros(256, dtype=torch.long)
    data = dn.Dataset(train=(x, y), validation=(x[:3], torch.arange(3)))
    problem = SupervisedProblem(model, data, Config())
    estimate = gradient_estimation.estimate_block(
        problem, problem.layout.read(model), ALL_ROWS, [noise_scales.GroupNoise(4)] * 2, seed=0
    )
    F.cross_entropy(model(x), y, reduction="sum").backward()
    actual, expected = problem.layout.unpack(estimate.gradient)["layer.bias"], model.layer.bias.grad
    assert (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("name", EDGE_CASES)
def test_weight_perturbation_is_limited_to_uncovered_parameters(name):
    make, shape, expected = EDGE_CASES[name]
    network = gradient_estimation.get_unit_network(create_problem(make, shape)[0])
    assert network.uncovered_names == expected


@pytest.mark.parametrize(
    ("between", "is_nonsmooth"),
    [(nn.ReLU(), False), (dn.Heaviside(), True), (Apply(lambda x: x + (20 * x).round()), True)],
)
def test_nonsmooth_layers_are_detected(between, is_nonsmooth):
    problem = SupervisedProblem(model := dense(between), random_data(FLAT, rows=200), Config())
    flags = gradient_estimation.detect_nonsmooth_groups(problem, weights(model), ALL_ROWS, seed=0)
    assert flags == [is_nonsmooth, False]


@given(st.integers(1, 40), st.integers(1, 70), st.integers(0, 99))
def test_directions_are_signs_and_orthogonal_if_there_are_enough(size, count, seed):
    directions = HadamardDirections(size, count, torch.Generator().manual_seed(seed))
    matrix = directions.combine(torch.eye(count))
    assert matrix.shape == (count, size)
    assert (matrix.abs() == 1).all()
    if count >= size and count.bit_count() == 1:
        assert torch.equal(matrix.T @ matrix, count * torch.eye(size))


@pytest.mark.parametrize(
    "settings", [{}, {"stride": 1}, {"padding": 1}, {"ceil_mode": True}, {"dilation": 2}]
)
def test_max_pool_matches_torch(settings):
    x = torch.randn(2, 3, 7, 6)
    assert torch.equal(max_pool(x, 2, **settings), F.max_pool2d(x, 2, **settings))


@pytest.fixture(scope="module")
def rings():
    """No line does better than 60% here, so the hidden layers have to learn."""
    x = torch.randn(1500, 6, generator=torch.Generator().manual_seed(0))
    y = (x[:, :2].norm(dim=1) > 1.2).long()
    return dn.Dataset(train=(x[:1000], y[:1000]), validation=(x[1000:], y[1000:]))


def create_two_layer_model(function):
    between = Apply(function)
    return nn.Sequential(nn.Linear(6, 16), between, nn.Linear(16, 8), between, nn.Linear(8, 2))


class NoBackwardPass(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        assert "backward" not in str(function)
        return function(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        partial(create_two_layer_model, torch.sign),
        partial(create_two_layer_model, lambda x: torch.from_numpy(x.numpy(force=True).round())),
        partial(
            create_two_layer_model, lambda x: (x > 1).float()
        ),  # at first, the second layer never fires
        partial(IntegrateAndFire, lambda x: (x > 0).float(), outputs=2, hidden=16),
    ],
    ids=["signs", "rounding in NumPy", "high thresholds", "spikes"],
)
def test_it_is_the_default_and_trains_hidden_layers_without_a_gradient(make, rings):
    result = dn.evolve(make(), rings, generations=300)
    assert result.settings["algorithm"] == "units"
    assert result.metrics["validation_accuracy"] > 0.9


def test_no_backward_pass_runs():
    with NoBackwardPass():
        result = dn.evolve("cnn", random_data(IMAGE), algorithm="units", generations=3)
    assert result.metrics["generations"] == 3


def test_a_custom_per_row_objective_is_optimised_and_reported(rings):
    costs = torch.tensor([[0.0, 1], [9, 0]])
    cost = dn.Objective(lambda out, y: costs[y, out.argmax(1)], per_row=True, name="cost")
    result = dn.evolve("mlp", rings, objectives=[cost], algorithm="units", generations=300)
    incurred_costs = cost.fn(result.model(rings.validation.x), rings.validation.y)
    assert result.metrics["validation_cost"] == pytest.approx(incurred_costs.mean().item())
    assert incurred_costs.mean() < 0.25  # the best constant answer costs 0.5
    assert (incurred_costs == 9).sum() < (incurred_costs == 1).sum()


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_column_of_errors_in_any_unit_fits_a_line(unit):
    x = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    data = dn.load_data((x, unit * (x @ torch.tensor([1.0, -2, 3]) + 5)))
    error = dn.Objective(lambda out, y: (out - y).square(), per_row=True)
    assert dn.evolve("linear", data, objectives=[error], generations=200).metrics["test_r2"] > 0.99


def test_rows_with_nan_scores_are_ignored(rings):
    def sometimes_nan(outputs, targets):
        losses = F.cross_entropy(outputs, targets, reduction="none")
        # Validation rows come 500 at a time, and stay finite.
        return losses.where((1e5 * losses % 50 > 1) | (len(losses) % 250 == 0), torch.nan)

    objectives = [dn.Objective(sometimes_nan, per_row=True)]
    result = dn.evolve("mlp", rings, objectives=objectives, generations=100, batch_size=None)
    assert result.metrics["validation_accuracy"] > 0.9


def test_row_weights_are_consistent_across_blocks(rings):
    x, y = rings.train
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 20]))
    data = dn.Dataset(train=(x[y.argsort()], y.sort().values), validation=rings.validation)
    states = []
    options = {"generations": 2, "batch_size": None, "callback": states.append}
    result = dn.evolve("linear", data, objectives=[loss], algorithm="units", **options)
    best = states[-1].best
    assert best.fitness.values[0] == pytest.approx(loss(result.to_model(best)(x), y).item(), 1e-4)


def test_a_layer_that_some_batches_skip_is_trained(blobs):
    class BatchSizeDependent(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Linear(5, 3), nn.Linear(5, 3)

        def forward(self, x):
            return x[:, :3] + (self.small(x) if len(x) < 20 else self.large(x))

    result = dn.evolve(BatchSizeDependent(), blobs, algorithm="units", generations=60)
    assert result.metrics["train_accuracy"] > 0.8


def test_a_warm_start_keeps_the_validation_loss_low(rings):
    trained = dn.evolve("mlp", rings, generations=150).model
    result = dn.evolve(trained, rings, init="model", generations=30)
    before = compute_plain_loss(trained, rings.validation)
    assert max(result.logbook.select("validation_loss")) < 1.2 * before


def test_bounds_hold_from_the_first_generation(blobs):
    states, bounds = [], (-0.1, 0.1)
    options = {"objectives": ["accuracy"], "bounds": bounds, "callback": states.append}
    dn.evolve("mlp", blobs, algorithm="units", generations=20, **options)
    assert max(abs(state.best.genes).max() for state in states) == pytest.approx(0.1)


def test_a_resumed_nonsmooth_run_equals_an_uninterrupted_one(rings, tmp_path):
    run = partial(dn.evolve, "heaviside", rings, hidden=[8], generations=12, log_every=1)
    run(out=tmp_path, callback=lambda state: state.generation == 5)
    assert_same_run(dn.resume(tmp_path, data=rings), run())


@pytest.mark.parametrize("options", [{"objectives": ["accuracy"]}, {"mutation_size": 0.1}])
def test_a_flat_objective_or_mutation_size_does_not_change_the_default(options, blobs):
    result = dn.evolve("mlp", blobs, hidden=[8], generations=1, **options)
    assert result.settings["algorithm"] == "units"


def test_unsupported_objectives_use_another_algorithm_or_raise(blobs):
    def mean(outputs, _targets):
        return outputs.mean()

    for objectives in (["accuracy", "loss"], [dn.Objective(mean)]):
        run = partial(dn.evolve, "linear", blobs, objectives=objectives, generations=1)
        assert run().settings["algorithm"] == "ga"
        with pytest.raises(dn.InputError, match="mean over rows"):
            run(algorithm="units")
    with pytest.raises(dn.InputError, match="a number for each of"):
        dn.evolve("linear", blobs, objectives=[dn.Objective(mean, per_row=True)])
    with pytest.raises(dn.InputError, match="Every individual scored NaN"):
        dn.evolve("linear", blobs, objectives=[dn.Objective(lambda _, y: y / 0, per_row=True)])


def test_the_champion_is_a_moving_average_of_the_means(blobs):
    states = []
    dn.evolve("linear", blobs, generations=30, conditioning=False, callback=states.append)
    mean = 0
    for state, following in pairwise(states):  # a population shows the mean before its step
        mean += min(1, 8 / state.generation) * (following.population[0].genes - mean)
        np.testing.assert_allclose(state.best.genes, mean, atol=1e-5)
    assert not np.allclose(mean, states[-1].population[0].genes, atol=1e-3)


def test_a_single_layer_starts_with_small_weights(blobs):
    def get_initial_loss(model, algorithm):
        return dn.evolve(model, blobs, algorithm=algorithm, generations=1).logbook[0]["train_loss"]

    uniform_loss = np.log(3)
    assert (
        abs(get_initial_loss("linear", "units") - uniform_loss)
        < 0.05
        < get_initial_loss("linear", "ga") - uniform_loss
    )
    assert get_initial_loss("mlp", "units") == pytest.approx(get_initial_loss("mlp", "ga"))


def test_adam_steps_match_hand_computed_values():
    model, scales = nn.Linear(4, 1), torch.tensor([0.5, 0.5, 0.5, 0.5, 1])
    adam = ScaledAdam(Codec(Layout(model), model, Config()), scales, sign=-1, weight_decay=0.5)
    genes, moments = torch.ones(5), (torch.zeros(5), torch.zeros(5))

    # The first step is rate * scale * sign(gradient). Weights, but not the bias, decay by 5%.
    gradient = torch.tensor([2.0, -2, 2, 0, 2])
    genes, moments = adam.apply_adam_step(genes, moments, gradient, 1, learning_rate=0.1)
    assert genes.tolist() == pytest.approx([0.9, 1.0, 0.9, 0.95, 0.9])

    # For the gradients 2 and -1: m = 0.08 / 0.19, v = 0.0496 / 0.0199, and m / sqrt(v) = 0.266699.
    # For 0 and 3: m = 0.3 / 0.19, v = 0.09 / 0.0199, and m / sqrt(v) = 0.742460.
    gradient = torch.tensor([2.0, -2, -1, 3, -1])
    genes, moments = adam.apply_adam_step(genes, moments, gradient, 2, learning_rate=0.1)
    assert genes.tolist() == pytest.approx([0.805, 1.0, 0.841665, 0.865377, 0.873330], abs=1e-6)


def test_accuracy_with_a_rare_class_does_not_collapse_to_the_common_class():
    x = torch.randn(3000, 6, generator=torch.Generator().manual_seed(1))
    radii = x[:, :2].norm(dim=1)
    data = dn.load_data((x, (radii > radii.quantile(0.965)).long()))
    result = dn.evolve("mlp", data, hidden=[256], objectives=["accuracy"], generations=200)
    inputs, labels = data.test
    assert result.model(inputs[labels == 1]).argmax(dim=1).float().mean() > 0.5


def test_the_default_trains_an_embedding():
    tokens = torch.randint(300, (3000, 5), generator=torch.Generator().manual_seed(0))
    data = dn.load_data((tokens, ((tokens % 2).sum(dim=1) > 2).long()))
    model = nn.Sequential(nn.EmbeddingBag(300, 8), nn.Linear(8, 2))
    assert dn.evolve(model, data, generations=100).metrics["test_accuracy"] > 0.9


@pytest.mark.parametrize("layer_type", mark_slow([nn.LSTM, nn.GRU], quick=[nn.LSTM]))
def test_the_default_trains_a_recurrent_layer(layer_type):
    x = torch.randn(1000, 3, 4, generator=torch.Generator().manual_seed(0))
    data = dn.load_data((x, (x[:, 0, :3] - x[:, 2, :3]).argmax(dim=1)))
    create_layer = partial(layer_type, 4, 4, batch_first=True)
    model = SequenceModel(create_layer, lambda layer, x: layer(x)[0][:, -1:])
    assert dn.evolve(model, data, generations=150).metrics["test_accuracy"] > 0.8


class HostTransferCounter(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        self.count += any(name in str(function) for name in ("local_scalar", "aten.nonzero"))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("model", ["mlp", "heaviside"])
def test_a_usual_generation_copies_only_its_scores_to_the_host(model, blobs, monkeypatch):
    counter, counts, original_step = HostTransferCounter(), {}, NodePerturbation.step

    def count_calls(method):
        def counted(*args, **kwargs):
            counter.count += 1
            return method(*args, **kwargs)

        return counted

    def counted_step(algorithm, progress):
        counter.count = 0
        with counter:
            original_step(algorithm, progress)
        counts[progress.generation] = counter.count

    for name in ("cpu", "numpy", "tolist"):
        monkeypatch.setattr(torch.Tensor, name, count_calls(getattr(torch.Tensor, name)))
    monkeypatch.setattr(NodePerturbation, "step", counted_step)
    dn.evolve(model, blobs, algorithm="units", generations=7, bounds=(-5, 5))
    assert [counts[generation] for generation in (3, 5, 6, 7)] == [1] * 4
