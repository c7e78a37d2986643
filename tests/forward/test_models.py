"""Typical user modules: each trains, predicts, loads and resumes, or raises a clear error."""

import warnings
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import OwnNet, assert_same_run
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import deap_nets as dn

SHORT_RUN = {"population": 20, "generations": 30, "progress": False}
RNG = np.random.default_rng(0)
Y = np.arange(150) % 3
X = (RNG.normal(size=(150, 5)) + 4 * np.eye(3, 5)[Y]).astype(np.float32)
IDS = RNG.integers(0, 4, (150, 6)) + 4 * Y[:, None]
MASK = (np.arange(6) < RNG.integers(3, 7, (150, 1))).astype(np.int64)


class Wrapped(OwnNet):
    def __init__(self, wrap):
        super().__init__(5, 3)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x))


class Leaky(nn.Module):
    """It never resets its potential, and writes to its attributes in every way."""

    def __init__(self):
        super().__init__()
        self.layer, self.potential, self.seen = nn.Linear(5, 3), 0.0, []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        for _ in range(3):
            self.potential = 0.5 * self.potential + self.layer(x).tanh()
        self.seen.append(self.potential)
        return self.potential * self.calls


class Bag(nn.Module):
    def __init__(self, casts=False):
        super().__init__()
        self.words, self.out, self.casts = nn.Embedding(12, 4), nn.Linear(4, 3), casts

    def forward(self, ids):
        return self.out(self.words(ids.long() if self.casts else ids).mean(dim=1))


class Mixed(Bag):
    def __init__(self):
        super().__init__()
        self.norm, self.extra = nn.BatchNorm1d(5), nn.Linear(5, 3)

    def forward(self, ids, numbers):
        return super().forward(ids) + self.extra(self.norm(numbers))


class OneArgument(Mixed):
    def forward(self, batch):
        return super().forward(batch["ids"], batch["numbers"])


def build_mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def build_modified_mlp(change):
    model = build_mlp()
    with warnings.catch_warnings(action="ignore"):  # torch deprecates most of these
        change(model)
    return model


def build_called_model():
    model = Wrapped(nn.Identity())
    model.register_forward_hook(lambda module, _, outputs: setattr(module, "last", outputs))
    model(torch.from_numpy(X))
    return model


MODELS = {
    "tuple": (lambda: Wrapped(lambda out: (out, out.sum())), X),
    "logits": (lambda: Wrapped(lambda out: SimpleNamespace(loss=None, logits=out)), X),
    "dict": (lambda: Wrapped(lambda out: {"hidden": out * 0, "logits": out}), X),
    "steps": (lambda: Wrapped(lambda out: torch.stack([out] * 7)), X),
    "state": (Leaky, X),
    "used": (build_called_model, X),
    "pruned": (lambda: build_modified_mlp(lambda m: prune.l1_unstructured(m[0], "weight", 0.3)), X),
    "weight_norm": (lambda: build_modified_mlp(lambda m: nn.utils.weight_norm(m[3])), X),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)), X),
    "tokens": (Bag, IDS),
    "casts": (lambda: Bag(casts=True), IDS),
    "integers for floats": (build_mlp, (X * 3).astype(int)),
    "two inputs": (Mixed, (IDS, X)),
    "counts beside ids": (Mixed, {"numbers": (X * 3).astype(int), "ids": IDS}),
    "one argument": (OneArgument, {"ids": IDS, "numbers": X}),
    "joined": (lambda: nn.Linear(11, 3), (MASK, X)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_predicts_opens_and_resumes(name, tmp_path):
    build, x = MODELS[name]
    model, data = build(), dn.load_data((x, Y))
    whole = dn.evolve(model, data, **SHORT_RUN)
    assert type(whole.model) is type(model)
    assert (whole.predict(x) == Y).mean() > 0.9
    best = min(row["validation_loss"] for row in whole.logbook)
    assert whole.metrics["validation_loss"] == pytest.approx(best, rel=1e-3, abs=1e-5)
    dn.evolve(model, data, out=tmp_path, callback=lambda state: state.generation == 9, **SHORT_RUN)
    assert_same_run(dn.resume(tmp_path, data=data, model=model, progress=False), whole)
    assert (dn.load_run(tmp_path, model=model).predict_proba(x) == whole.predict_proba(x)).all()


@pytest.mark.parametrize("name", ["tuple", "state", "pruned", "tokens", "two inputs"])
def test_gradients_reach_such_models_too(name):
    build, x = MODELS[name]
    options = {"algorithm": "adam", "lr": 0.05, "generations": 30, "progress": False}
    assert dn.evolve(build(), dn.load_data((x, Y)), **options).metrics["test_accuracy"] > 0.85


def test_state_gives_the_scores_of_a_loop_and_is_not_left_behind():
    data = dn.load_data((X, Y))
    toolbox = dn.make_toolbox(Leaky(), data)
    population = toolbox.population(n=4)
    for individual, (loss,) in zip(
        population, toolbox.map(toolbox.evaluate, population), strict=True
    ):
        model = deepcopy(toolbox.to_model(individual))
        assert (model.potential, model.seen, model.calls) == (0, [], 0)
        assert loss == pytest.approx(
            F.cross_entropy(model(data.train.x), data.train.y).item(), 1e-4
        )


def test_the_returned_model_is_called_as_the_users_own():
    model = dn.evolve(Mixed(), dn.load_data(((IDS, X), Y)), **SHORT_RUN).model
    assert (model(torch.tensor(IDS), torch.tensor(X)).argmax(1).numpy() == Y).mean() > 0.9
    assert model.norm.running_var.max() > 2


def test_a_pruned_weight_is_up_to_date_and_stays_pruned():
    layer = dn.evolve(MODELS["pruned"][0](), dn.load_data((X, Y)), **SHORT_RUN).model[0]
    assert torch.equal(layer.weight, layer.weight_orig * layer.weight_mask)
    assert (layer.weight == 0).sum() == 12


@pytest.mark.parametrize("casts", [False, True])
def test_token_ids_in_an_archive_are_not_scaled(tmp_path, casts):
    np.savez(tmp_path / "ids.npz", x=IDS, y=Y)
    dn.evolve(Bag(casts), dn.load_data(tmp_path / "ids.npz"), out=tmp_path / "run", **SHORT_RUN)
    result = dn.resume(tmp_path / "run", model=Bag(casts), generations=40, progress=False)
    assert torch.equal(result.transform(tmp_path / "ids.npz"), torch.tensor(IDS))
    assert (result.predict(IDS[:, :4]) == Y).mean() > 0.9


def test_a_wrong_index_is_refused_wherever_it_lies():
    ids = IDS.copy()
    ids[77, 2] = 12
    with pytest.raises(dn.InputError, match="below its size"):
        dn.evolve(Bag(), dn.load_data((ids, Y)), **SHORT_RUN)
    with pytest.raises(dn.InputError, match="cannot read rows"):
        dn.evolve(Bag(), dn.load_data((IDS, Y)), **SHORT_RUN).predict(ids)


def test_a_loader_gives_each_of_its_rows_once():
    rows = TensorDataset(*map(torch.tensor, (IDS, X, Y)))
    loaded = dn.load_data(DataLoader(rows, batch_size=64, shuffle=True, drop_last=True))
    assert loaded.compute_fingerprint() == dn.load_data(((IDS, X), Y)).compute_fingerprint()
    some = DataLoader([{"numbers": x, "labels": y} for x, y in zip(X, Y, strict=True)], 8)
    part = DataLoader(some.dataset, 8, sampler=SubsetRandomSampler(range(20)))
    data = dn.Dataset(train=some, validation=part)
    assert (data.validation.x.numpy() == X[:20]).all()


def test_a_tuple_of_rows_is_one_input():
    assert (
        dn.load_data((tuple(X), tuple(Y))).compute_fingerprint()
        == dn.load_data((X, Y)).compute_fingerprint()
    )


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_text_classifiers_head_evolves_on_a_body_that_runs_once(family, masked):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=12, num_labels=3, intermediate_size=16, initializer_range=0.3, **sizes
    )
    model = getattr(transformers, f"{family}ForSequenceClassification")(config)
    model.base_model.requires_grad_(False)
    calls, seen = [], []
    model.base_model.register_forward_hook(lambda *_: calls.append(1))
    x = {"input_ids": IDS, "attention_mask": MASK} if masked else IDS
    data = dn.load_data((x, Y))
    result = dn.evolve(model, data, callback=lambda _: seen.append(len(calls)), **SHORT_RUN)
    assert seen[0] == seen[-1]
    inputs = {k: torch.tensor(v) for k, v in (x if masked else {"input_ids": x}).items()}
    assert (result.model(**inputs).logits.argmax(1).numpy() == Y).mean() > 0.7


def test_a_stock_spiking_net_trains():
    snn = pytest.importorskip("snntorch")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.neurons = nn.Linear(5, 3), snn.Leaky(beta=0.9)

        def forward(self, x):
            potential, spikes, potentials = self.neurons.init_leaky(), [], []
            for _ in range(4):
                spike, potential = self.neurons(self.layer(x), potential)
                spikes.append(spike)
                potentials.append(potential)
            return torch.stack(spikes), torch.stack(potentials)

    stock = nn.Sequential(nn.Linear(5, 3), snn.Leaky(beta=0.9, init_hidden=True, output=True))
    for model in (Net(), stock):
        result = dn.evolve(model, dn.load_data((X, Y)), **SHORT_RUN)
        assert (result.predict(X) == Y).mean() > 0.85
        assert (result.predict_proba(X) == result.predict_proba(X)).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("algorithm", ["ga", "adam", "memetic"])
def test_the_callers_gradient_mode_changes_nothing(mode, algorithm):
    def run():
        torch.manual_seed(0)
        options = {"algorithm": algorithm, "generations": 3, "batch_size": 32, "progress": False}
        return dn.evolve(build_mlp(), dn.load_data((X, Y)), **options)

    with mode():
        inside = run()
        inside.predict(X)
    assert_same_run(inside, run())
    inside.model(torch.tensor(X)).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_trains_and_keeps_its_type(dtype, tmp_path):
    model = build_mlp().to(dtype)
    result = dn.evolve(model, dn.load_data((X, Y)), out=tmp_path, **SHORT_RUN)
    assert {each.dtype for each in result.model.parameters()} == {dtype}
    assert result.model[1].running_var.dtype == dtype
    assert (result.predict(X) == Y).mean() > 0.9
    assert (dn.load_run(tmp_path, model=model).predict(X) == result.predict(X)).all()


def test_float64_is_refused_with_a_remedy_that_works():
    data = dn.load_data((X, Y))
    with pytest.raises(dn.InputError, match=r"model\.float\(\)"):
        dn.evolve(build_mlp().double(), data, **SHORT_RUN)
    torch.set_default_dtype(torch.float64)
    try:
        model = build_mlp()
        with pytest.raises(dn.InputError, match="set_default_dtype"):
            dn.evolve("mlp", data, **SHORT_RUN)
    finally:
        torch.set_default_dtype(torch.float32)
    assert dn.evolve(model.float(), data, **SHORT_RUN).metrics["test_accuracy"] > 0.9
