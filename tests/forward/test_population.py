"""A bound `PopulationModule` gives the outputs of a loop over each candidate's own module."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from zoo import MODELS, Custom

import deap_nets as dn
from deap_nets.forward.population import PopulationModule
from deap_nets.genomes.layout import Layout
from deap_nets.genomes.noise import RankOne, to_dense

CANDIDATE_COUNT = 4


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def create_candidates(module, rank_one=True, scale=0.2):
    """Return random parameters of all candidates, and a separate module for each candidate."""
    layout, parameters = Layout(module.eval()), {}
    for name, shape in layout.shapes.items():
        mean = module.get_parameter(name).detach().float()
        if rank_one and len(shape) == 2:
            left, right = scale * torch.randn(CANDIDATE_COUNT, shape[0]), torch.randn(2, shape[1])
            parameters[name] = RankOne(mean, left, right, torch.arange(CANDIDATE_COUNT) // 2)
        else:
            parameters[name] = mean + scale * torch.randn(CANDIDATE_COUNT, *shape)
    candidates = [deepcopy(module) for _ in range(CANDIDATE_COUNT)]
    for index, candidate in enumerate(candidates):
        for name, value in parameters.items():
            candidate.get_parameter(name).copy_(to_dense(value)[index])
    return parameters, candidates


def create_population(module, rank_one=True):
    """Return the engine, its bound model, and a separate module for each candidate."""
    parameters, candidates = create_candidates(module, rank_one)
    engine = PopulationModule(module, Layout(module))
    return engine, engine.bind(parameters), candidates


def call_in_loop(functions, *inputs):
    chunks = [tensor.clone().chunk(CANDIDATE_COUNT) for tensor in inputs]
    return torch.cat([function(*own) for function, *own in zip(functions, *chunks, strict=True)])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


class Wrapper(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def build_time_first_gru():
    return Wrapper(lambda m, x: m.gru(x.transpose(0, 1))[0][0], gru=nn.GRU(4, 5, 2))


def build_cross_attention():
    def attend(module, x):
        memory = x.flip(1)
        return module.attention(x, memory, memory)[0]

    return Wrapper(attend, attention=nn.MultiheadAttention(4, 2, batch_first=True))


def build_transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)


def build_tied_embedding():
    def predict(module, x):
        return module.table((x > 0).sum(dim=1)).tanh() @ module.table.weight.T

    return Wrapper(predict, table=nn.Embedding(7, 4))


SEQUENCE_MODELS = {
    "time-first gru": (build_time_first_gru, (4, 4)),
    "cross-attention": (build_cross_attention, (4, 4)),
    "transformer": (build_transformer, (4, 4)),
    "tied embedding": (build_tied_embedding, (6,)),
}
ALL_MODELS = {name: entry[:2] for name, entry in MODELS.items()} | SEQUENCE_MODELS


@pytest.mark.parametrize(("rows_per_candidate", "rank_one"), [(1, False), (3, True)])
@pytest.mark.parametrize("name", ALL_MODELS)
def test_outputs_equal_a_loop(name, rows_per_candidate, rank_one):
    build, shape = ALL_MODELS[name]
    engine, model, candidates = create_population(build(), rank_one)
    # Constant inputs on the first call must not lead to a path that is wrong for later ones.
    for scale in (0, 1, 2):
        x = scale * torch.randn(CANDIDATE_COUNT * rows_per_candidate, *shape)
        assert_close(model(x.clone()), call_in_loop(candidates, x))
    assert ("loop" in engine.paths) == (name == "branches")


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("name", ["gated", "recurrent", "reflecting", *SEQUENCE_MODELS])
def test_shared_inputs_give_each_candidates_outputs(name, vectorize):
    build, shape = ALL_MODELS[name]
    module, x = build().eval(), torch.randn(5, *shape)
    parameters, candidates = create_candidates(module)
    forward = PopulationModule(module, Layout(module)).bind_shared_inputs(parameters, vectorize)
    assert_close(forward(x), torch.stack([candidate(x) for candidate in candidates]))


def test_compiled_chain_equals_torch_for_large_and_invalid_inputs():
    layers = (
        nn.Linear(1, 3, bias=False),
        nn.Tanh(),
        nn.Linear(3, 2).requires_grad_(False),
        nn.ReLU(),
    )
    engine, model, candidates = create_population(nn.Sequential(*layers), rank_one=False)
    for x in (*torch.linspace(-30, 30, 200).view(-1, 4, 1), torch.full((4, 1), torch.nan)):
        torch.testing.assert_close(model(x), call_in_loop(candidates, x), equal_nan=True)
    assert engine.paths == {"chain"}
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.zeros(4, 2))


@pytest.mark.parametrize("layer_count", [1, CANDIDATE_COUNT])
def test_recurrent_state_is_split_on_its_row_axis(layer_count):
    engine, model, candidates = create_population(nn.LSTM(3, 4, layer_count, batch_first=True))
    x = torch.randn(CANDIDATE_COUNT, 5, 3)
    _, state = model(x[:, :2])
    outputs, (hidden, _) = model(x[:, 2:], hx=state)
    assert_close(outputs, call_in_loop([lambda x, m=m: m(x)[0][:, 2:] for m in candidates], x))
    assert hidden.shape == (layer_count, CANDIDATE_COUNT, 4)
    assert engine.paths == {"vmap"}


def test_time_first_layer_is_split_on_its_batch_axis():
    _, model, candidates = create_population(nn.GRU(3, 5))
    x = torch.randn(8, CANDIDATE_COUNT, 3)
    expected = [each(x[:, [index]])[0] for index, each in enumerate(candidates)]
    assert_close(model(x)[0], torch.cat(expected, dim=1))


def test_causal_mask_is_shared_even_if_its_size_equals_the_row_count():
    _, model, candidates = create_population(build_transformer())
    x, mask = torch.randn(4, 4, 4), nn.Transformer.generate_square_subsequent_mask(4)
    expected = call_in_loop([lambda x, m=m: m(x, mask=mask) for m in candidates], x)
    assert_close(model(x, mask=mask), expected)


def test_sequences_can_be_packed_in_forward():
    def run_packed(module, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(module.gru(packed)[0], batch_first=True, total_length=5)[0]

    _, model, candidates = create_population(Wrapper(run_packed, gru=nn.GRU(3, 4)))
    x = torch.randn(8, 5, 3)
    for lengths in (torch.full((8,), 5), torch.randint(1, 6, (8,))):
        assert_close(model(x, lengths), call_in_loop(candidates, x, lengths))


class StatefulPolicy(nn.Module):
    def __init__(self, mixes_rows):
        super().__init__()
        self.cell, self.norm, self.mixes_rows = nn.GRUCell(3, 5), nn.LayerNorm(5), mixes_rows
        self.gain, self.hidden = nn.Parameter(torch.ones(5)), None

    def reset(self, row_count):
        self.hidden = torch.zeros(row_count, 5)

    def forward(self, x):
        hidden = self.hidden
        if self.mixes_rows and hidden is not None:
            hidden = hidden + hidden.mean(dim=0)
        self.hidden = self.cell(x, hidden)
        return self.norm(self.hidden) * self.gain.exp()


@pytest.mark.parametrize("resets_first", [False, True])
@pytest.mark.parametrize(("mixes_rows", "path"), [(False, "intercept"), (True, "loop")])
def test_each_candidate_keeps_its_own_state(mixes_rows, path, resets_first):
    module = StatefulPolicy(mixes_rows)
    engine, model, candidates = create_population(module)
    for step, x in enumerate(torch.randn(6, 8, 3)):
        if step == 3 or (step == 0 and resets_first):
            model.reset(8)
            for candidate in candidates:
                candidate.reset(2)
        assert_close(model(x), call_in_loop(candidates, x))
    assert module.hidden is None
    assert engine.paths == {path}


def test_state_that_a_call_only_reads_is_not_mixed_across_candidates():
    module = Wrapper(lambda m, x: m.layer(x - m.goal.mean(dim=0)), layer=nn.Linear(3, 2), goal=None)
    parameters, candidates = create_candidates(module)
    engine, x = PopulationModule(module, Layout(module)), torch.randn(8, 3)
    for goal in (torch.zeros(8, 3), torch.randn(8, 3)):
        model = engine.bind(parameters)
        model.goal = goal
        for candidate, rows in zip(candidates, goal.chunk(CANDIDATE_COUNT), strict=True):
            candidate.goal = rows
        assert_close(model(x), call_in_loop(candidates, x))


def test_a_parameter_in_a_plain_list_evolves():
    module = Wrapper(lambda m, x: x @ m.matrices[0].T, layer=nn.Linear(3, 2))
    module.matrices = [module.layer.weight]
    _, model, candidates = create_population(module)
    x = torch.randn(8, 3)
    assert_close(model(x), call_in_loop(candidates, x))


def test_a_property_that_computes_with_weights_is_refused():
    _, model, _ = create_population(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))
    with pytest.raises(dn.InputError, match="weight uses weights that differ by candidate"):
        _ = model.weight


def test_a_branch_that_the_first_call_skipped_is_not_shared():
    def branch(module, x):
        return module.b(x if x.sum() < 50 else -x)

    _, model, candidates = create_population(Custom(branch))
    for x in (torch.zeros(4, 6), torch.arange(24.0).view(4, 6)):
        assert_close(model(x), call_in_loop(candidates, x))


def test_structured_inputs_and_outputs():
    def act(module, batch, temperature):
        mean = module.layer(batch["x"]) / temperature
        policy = torch.distributions.Normal(mean, module.log_std.exp())
        return {"policy": policy, "value": mean.sum(dim=1).squeeze(), "log_std": module.log_std}

    module = Wrapper(act, layer=nn.Linear(3, 2), log_std=nn.Parameter(torch.zeros(2)))
    _, model, candidates = create_population(module)
    x = torch.randn(4, 3)
    outputs = model({"x": x}, temperature=2.0)
    means = call_in_loop([each.layer for each in candidates], x) / 2
    assert_close(outputs["policy"].mean, means)
    assert outputs["policy"].sample().shape == (4, 2)
    assert_close(outputs["value"], means.sum(dim=1))
    assert_close(outputs["log_std"], torch.stack([each.log_std for each in candidates]))


def test_submodules_methods_and_attributes_use_the_candidates_weights():
    module = nn.Sequential(Custom(lambda m, x: m.a(x)), nn.Linear(6, 2))
    _, model, candidates = create_population(module)
    x = torch.randn(8, 6)
    assert_close(model[0].b(x), call_in_loop([each[0].b for each in candidates], x))
    assert_close(model.eval().forward(x), call_in_loop(candidates, x))
    assert_close(model[1].weight, torch.stack([each[1].weight for each in candidates]))
    assert_close(next(model.parameters()), torch.stack([each[0].gain for each in candidates]))
    assert model[1].in_features == 6
    with pytest.raises(dn.InputError, match="state_dict"):
        model.state_dict()


def test_an_assigned_attribute_applies_to_one_binding_only():
    module = Wrapper(lambda m, x: m.layer(x) if m.is_on else x, layer=nn.Linear(3, 3), is_on=True)
    _, model, _ = create_population(module)
    x = torch.randn(4, 3)
    assert not torch.equal(model(x), x)
    model.is_on = False
    assert torch.equal(model(x), x)
    assert module.is_on


def test_a_row_count_that_does_not_divide_is_refused():
    _, model, _ = create_population(nn.Linear(3, 2))
    with pytest.raises(dn.InputError, match=r"multiple of 4; got shape \(6, 3\)"):
        model(torch.zeros(6, 3))


def test_path_selection_draws_no_random_numbers():
    _, model, _ = create_population(Custom(lambda m, x: m.a(x) + torch.randn_like(x)))
    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(model(torch.zeros(4, 6)))
    assert torch.equal(*outputs)


def test_an_engine_can_be_pickled_after_use():
    engine, model, _ = create_population(nn.Linear(3, 2))
    x, genes = torch.randn(4, 3), torch.randn(4, 8)
    model(x)
    outputs = pickle.loads(pickle.dumps(engine)).bind(engine.layout.unpack(genes))(x)
    assert_close(outputs, engine.bind(engine.layout.unpack(genes))(x))


def build_language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=32, **sizes)
        return transformers.GPT2LMHeadModel(config)
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if family == "lora":
        peft = pytest.importorskip("peft")
        options = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(model, options)
    return model


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("rank_one", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "lora"])
def test_language_models_generate_as_a_loop_does(family, rank_one):
    engine, model, candidates = create_population(build_language_model(family), rank_one)
    ids = torch.randint(3, 40, (8, 5))
    mask = (torch.arange(5) >= torch.arange(8)[:, None] % 2).long()

    def generate(module, ids, mask):
        tokens = module.generate(input_ids=ids, attention_mask=mask, max_new_tokens=4)
        return F.pad(tokens, (0, 9 - tokens.shape[1]))

    functions = [lambda *inputs, m=m: generate(m, *inputs) for m in candidates]
    np.testing.assert_equal(
        generate(model, ids, mask).numpy(), call_in_loop(functions, ids, mask).numpy()
    )
    logits = call_in_loop([lambda ids, m=m: m(ids).logits for m in candidates], ids)
    assert_close(model(ids).logits, logits)
    cache = model(ids[:, :4]).past_key_values
    assert_close(model(ids[:, 4:], past_key_values=cache).logits, logits[:, 4:])
    assert model.generate(input_ids=ids, do_sample=True, max_new_tokens=2).shape[0] == 8
    assert engine.paths == {"intercept"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_modules_take_float32_weights(dtype):
    engine, model, candidates = create_population(build_language_model("llama").to(dtype))
    ids = torch.randint(3, 40, (4, 5))
    expected = call_in_loop([lambda ids, m=m: m(ids).logits for m in candidates], ids)
    torch.testing.assert_close(model(ids).logits, expected, atol=0.1, rtol=0.05)
    assert engine.paths == {"intercept"}
