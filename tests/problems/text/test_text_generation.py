"""`TextGeneration` on a tiny language model with random weights."""

import csv
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers

import deap_nets as dn

WORDS = ["<end>", "<user>", "<assistant>", "good", "bad", *"abcdefghijk"]
PROMPTS = [f"{first} {second}" for first in "abcde" for second in ("f", "g h", "i j k", "k")]
FAST_OPTIONS = {"generations": 3, "population": 6, "progress": False}
LARGE_STEPS = {"mutation_size": 3, "lr": 3}
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    """It has no padding token, like GPT-2's."""
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def build_model(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def count_good_words(completions, **kwargs):
    return [float(text.split().count("good")) for text in completions]


@pytest.fixture
def create_task(tokenizer):
    def create(reward_function=count_good_words, prompts=PROMPTS, **arguments):
        arguments = {"tokenizer": tokenizer, "max_new_tokens": 4} | arguments
        return dn.TextGeneration(prompts, reward_function, **arguments)

    return create


def sum_token_ids(completion_ids, **kwargs):
    return list(map(sum, completion_ids))


def generate_alone(model, tokenizer, prompt):
    token_ids = torch.tensor([tokenizer(prompt)["input_ids"]])
    return model.generate(token_ids, max_new_tokens=4)[0, token_ids.shape[1] :].tolist()


def list_changed_parameters(first, second):
    pairs = zip(first.named_parameters(), second.parameters(), strict=True)
    return [name for (name, old), new in pairs if not torch.equal(old, new)]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_defaults_raise_the_reward_and_the_model_saves(family, create_task, tokenizer, tmp_path):
    model, task = build_model(family), create_task(sum_token_ids, test_prompts=["b b", "c", "d e"])
    original = deepcopy(model)
    result = dn.evolve(model, task, generations=30)
    assert result.metrics["validation_reward"] > result.logbook[0]["validation_reward"] + 5
    assert not list_changed_parameters(model, original)
    assert list_changed_parameters(model, result.model) == result.evolved
    assert not any("embed" in name or "wte" in name for name in result.evolved)
    result.model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    rewards = [sum(generate_alone(loaded, tokenizer, each)) for each in task.test_prompts]
    assert result.metrics["test_reward"] == pytest.approx(np.mean(rewards))
    assert tokenizer.pad_token is None


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_fitness_is_that_of_the_candidates_own_model(family, create_task, tokenizer):
    states, held_out = [], {"validation_prompts": ["a"], "test_prompts": ["b"]}
    task = create_task(sum_token_ids, PROMPTS[:3], **held_out)
    options = FAST_OPTIONS | {"batch_size": 3, "mutation_size": 5, "parameters": ["*"]}
    result = dn.evolve(build_model(family), task, callback=states.append, **options)
    population = states[-1].population
    expected = [
        np.mean([sum(generate_alone(model, tokenizer, prompt)) for prompt in PROMPTS[:3]])
        for model in map(result.to_model, population)
    ]
    assert [each.fitness.values[0] for each in population] == pytest.approx(expected)
    assert len(set(expected)) > 2


def test_trl_keywords_and_conversations(create_task):
    datasets, calls = pytest.importorskip("datasets"), []

    def record_call(**keywords):
        calls.append(keywords)
        keywords["log_metric"]("name", 1.0)
        keywords["log_extra"]("column", [])
        return [1.0] * len(keywords["completions"])

    conversations = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = datasets.Dataset.from_dict({"prompt": conversations, "answer": PROMPTS})
    result = dn.evolve(build_model(), create_task(record_call, prompts), **FAST_OPTIONS)
    for call in calls:
        assert [messages[0]["content"] for messages in call["prompts"]] == call["answer"]
        for (message,), ids in zip(call["completions"], call["completion_ids"], strict=True):
            text = " ".join(WORDS[index] for index in ids if index)
            assert message == {"role": "assistant", "content": text}
            assert 0 not in ids[:-1]
    assert {call["trainer_state"].global_step for call in calls} == {0, 1, 2, 3}
    assert {call["trainer_state"].max_steps for call in calls[1:]} == {3}
    assert result.logbook[-1]["sample_prompt"] in PROMPTS


def test_a_list_of_functions_is_summed_without_none(create_task):
    async def give_two(completions, **kwargs):
        return torch.full((len(completions),), 2.0)

    def give_none(completions):
        return [None] * len(completions)

    functions = [give_two, give_none, lambda weight: weight]
    task = create_task(functions, pd.DataFrame({"prompt": PROMPTS, "weight": 0.5}))
    assert dn.evolve(build_model(), task, **FAST_OPTIONS).metrics["test_reward"] == 2.5


def test_held_out_prompts_are_never_trained_on(create_task):
    batches = []

    def record_prompts(prompts):
        batches.append(set(prompts))
        return [0] * len(prompts)

    task = create_task(record_prompts, PROMPTS * 2)
    train, validation, test = ({row["prompt"] for row in rows} for rows in task.splits)
    assert len(train) + len(validation) + len(test) == len(PROMPTS)
    dn.evolve(build_model(), task, **FAST_OPTIONS)
    assert [batch for batch in batches if not (batch <= train or batch == validation)] == [test]


@pytest.mark.filterwarnings("ignore:reward_function raised")
@pytest.mark.parametrize("failure", [None, float("nan"), "exception"])
def test_prompts_without_a_reward_do_not_stop_training(failure, create_task):
    def rate_some(prompts, completion_ids):
        fails = [prompt[0] in "ab" for prompt in prompts]
        if failure == "exception" and any(fails):
            raise KeyError("no answer")
        return [
            failure if fail else sum(ids) for fail, ids in zip(fails, completion_ids, strict=True)
        ]

    task = create_task(rate_some, validation_prompts=["a", *PROMPTS[8:]])
    result = dn.evolve(build_model(), task, generations=10, population=16, **LARGE_STEPS)
    assert result.metrics["validation_reward"] > result.logbook[0]["validation_reward"]
    assert np.isfinite(result.to_dataframe()["mean_reward"]).all()


def test_a_function_that_fails_for_good_keeps_the_best_model(create_task):
    def fail_later(completion_ids, trainer_state):
        if trainer_state.global_step > 4:
            raise ConnectionError("the judge is down")
        return sum_token_ids(completion_ids)

    options = FAST_OPTIONS | {"generations": 6, "population": 16, "log_every": 1} | LARGE_STEPS
    with pytest.warns(UserWarning, match="the judge is down"):
        result = dn.evolve(build_model(), create_task(fail_later), **options)
    best = result.to_dataframe()["validation_reward"].idxmax()
    assert result.metrics["best_generation"] == best > 0


def test_a_broken_function_raises_at_the_start(create_task):
    with pytest.raises(ZeroDivisionError):
        dn.evolve(build_model(), create_task(lambda: 1 / 0))
    with pytest.raises(dn.InputError, match="None or NaN for all"):
        dn.evolve(build_model(), create_task(lambda prompts: [None] * len(prompts)))
    with pytest.raises(dn.InputError, match="a number or None for each"):
        dn.evolve(build_model(), create_task(lambda: 1.0))


def test_the_penalty_is_the_loss_under_the_first_model(create_task, tokenizer):
    model = build_model("gpt2")
    task = create_task(sum_token_ids, test_prompts=["b b a", "c"], divergence_penalty=2)
    result = dn.evolve(model, task, generations=10)
    losses = []
    for prompt in task.test_prompts:
        prompt_ids = tokenizer(prompt)["input_ids"]
        generated = generate_alone(result.model, tokenizer, prompt)
        labels = torch.tensor([[-100] * len(prompt_ids) + generated])
        losses.append(model(torch.tensor([prompt_ids + generated]), labels=labels).loss.item())
    metrics = result.metrics
    assert metrics["best_generation"] == 10
    assert metrics["test_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    expected = metrics["test_reward"] - 2 * metrics["test_loss"]
    assert metrics["test_penalized_reward"] == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_an_unbroken_one(dtype, create_task, tmp_path):
    model, task = build_model().to(dtype), create_task(sum_token_ids, divergence_penalty=0.5)
    options = {"generations": 4, "population": 16, "log_every": 1} | LARGE_STEPS
    expected = dn.evolve(model, task, **options)
    dn.evolve(model, task, out=tmp_path, callback=lambda state: state.generation == 2, **options)
    resumed = dn.resume(tmp_path, data=task, model=model)
    assert expected.metrics["best_generation"] > 0
    assert not list_changed_parameters(resumed.model, expected.model)
    assert {each.dtype for each in resumed.model.parameters()} == {dtype}
    histories = [each.to_dataframe().drop(columns="seconds") for each in (resumed, expected)]
    pd.testing.assert_frame_equal(*histories)
    with (tmp_path / "history.csv").open() as file:
        assert list(csv.DictReader(file))[-1]["sample_prompt"] in PROMPTS
    assert not list_changed_parameters(dn.load_run(tmp_path, model=model).model, expected.model)
    with pytest.raises(dn.InputError, match="prompts with the hash"):
        dn.resume(tmp_path, data=create_task(prompts=PROMPTS[1:]), model=model)


def test_lora_evolves_only_its_adapter(create_task, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(build_model(), config)
    result = dn.evolve(
        model, create_task(sum_token_ids, validation_prompts=PROMPTS), generations=20
    )
    assert result.metrics["validation_reward"] > result.logbook[0]["validation_reward"] + 5
    assert all("lora_" in name for name in list_changed_parameters(model, result.model))
    result.model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(build_model(), tmp_path)
    assert not list_changed_parameters(loaded, result.model)


def test_workers_give_the_same_model(create_task):
    distributed = pytest.importorskip("distributed")
    model, task = build_model(), create_task(sum_token_ids)
    local_states, worker_states = [], []
    dn.evolve(model, task, callback=local_states.append, **FAST_OPTIONS, **LARGE_STEPS)
    cluster = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "processes": False,
        "dashboard_address": None,
    }
    with distributed.Client(n_workers=1, **cluster) as client:
        options = FAST_OPTIONS | LARGE_STEPS | {"client": client}
        dn.evolve(model, task, callback=worker_states.append, **options)
    assert worker_states[-1].best == local_states[-1].best != local_states[0].best


@pytest.mark.parametrize("algorithm", ["ga", "ars", "steady-state"])
def test_other_algorithms_run(algorithm, create_task, device):
    task = create_task(sum_token_ids)
    result = dn.evolve(build_model(), task, algorithm=algorithm, device=device, **FAST_OPTIONS)
    assert result.metrics["validation_reward"] >= result.logbook[0]["validation_reward"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "a b"}, "list or a data set"),
        ({"prompts": []}, "empty"),
        ({"prompts": ["a", "b"]}, "too few"),
        ({"prompts": [{"question": "a"}]}, "column 'prompt'"),
        ({"prompts": {"train": PROMPTS}}, "pass one split"),
        ({"prompts": [*PROMPTS, 3]}, r"prompts\[20\]"),
        ({"prompts": [*PROMPTS, ""]}, "no tokens"),
        ({"max_new_tokens": 30}, "32 positions"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"divergence_penalty": -1}, "divergence_penalty"),
        ({"tokenizer": "gpt2"}, "AutoTokenizer"),
        ({"reward_function": "a/model"}, "reward_function"),
    ],
)
def test_wrong_arguments_are_named(arguments, message, create_task):
    with pytest.raises(dn.InputError, match=message):
        dn.evolve(build_model(), create_task(**arguments), **FAST_OPTIONS)


def test_another_kind_of_model_is_refused(create_task):
    with pytest.raises(dn.InputError, match="causal language model"):
        dn.evolve(torch.nn.Linear(2, 2), create_task())


@pytest.mark.hub
def test_distilgpt2_has_the_reward_of_its_own_completions():
    name, prompts = "distilbert/distilgpt2", ["The film was", "I think that the book"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    held_out = {"validation_prompts": ["A trip"], "test_prompts": prompts}
    task = dn.TextGeneration(
        ["The meal was"], sum_token_ids, tokenizer=tokenizer, max_new_tokens=4, **held_out
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    result = dn.evolve(model, task, generations=1, population=4)
    rewards = [sum(generate_alone(result.model, tokenizer, prompt)) for prompt in prompts]
    assert result.metrics["test_reward"] == np.mean(rewards)
