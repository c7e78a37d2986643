"""The models, prompts and rewards of `language_models.py`."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

import deap_nets as dn

TEMPLATES = [
    *("The {} was", "I thought the {}", "This {} is", "My friend said the {}"),
    *("After the {}, I", "Honestly, the {}", "Our {} turned out", "What a {}"),
]
SUBJECTS = {
    "train": "movie book hotel restaurant concert phone game album trip lecture meal show camera "
    "play flight service museum course laptop story party city car team",
    "validation": "song beach printer wedding",
    "test": "novel cafe festival tablet tour seminar dinner garden",
}


@dataclass
class Workload:
    """A model, its prompts as rows, and a reward that is positive for a success."""

    model: Any
    tokenizer: Any
    reward_function: Callable[..., list[float]]
    max_new_tokens: int
    train: list[dict[str, Any]]
    validation: list[dict[str, Any]]
    test: list[dict[str, Any]]

    def create_task(self) -> Any:
        return dn.TextGeneration(
            self.train,
            self.reward_function,
            tokenizer=self.tokenizer,
            max_new_tokens=self.max_new_tokens,
            validation_prompts=self.validation,
            test_prompts=self.test,
        )

    def complete(self, model: Any, rows: list[dict[str, Any]]) -> tuple[Any, Any, Any]:
        """Return the encoded prompts, the greedy completions and their rewards."""
        tokenizer, prompts = self.tokenizer, [row["prompt"] for row in rows]
        is_chat = not isinstance(prompts[0], str)
        encode = partial(tokenizer.apply_chat_template, add_generation_prompt=True)
        inputs = (encode if is_chat else tokenizer)(prompts, padding=True, return_tensors="pt")
        sequences = model.generate(
            **inputs,
            max_new_tokens=self.max_new_tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        tokens = sequences[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        rewards = self.reward_function(
            prompts=prompts,
            completions=[[{"content": text}] for text in texts] if is_chat else texts,
            answer=[row.get("answer") for row in rows],
        )
        return inputs, tokens, np.array(rewards)

    @torch.no_grad()
    def evaluate(self, model: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the share of successes, the mean reward and the loss under the first model."""
        inputs, tokens, rewards = self.complete(model, rows)
        is_stop = tokens == self.tokenizer.eos_token_id
        is_generated = is_stop.cumsum(1) - is_stop.int() == 0
        mask = torch.cat([inputs["attention_mask"], is_generated], 1)
        logits = self.model(
            torch.cat([inputs["input_ids"], tokens], 1),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=tokens.shape[1] + 1,
        ).logits[:, :-1]
        return {
            "success": float((rewards > 0).mean()),
            "reward": float(rewards.mean()),
            "loss": float(F.cross_entropy(logits[is_generated], tokens[is_generated])),
            "samples": self.tokenizer.batch_decode(tokens[:3], skip_special_tokens=True),
        }


def load_model(name: str) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), tokenizer


def load_sentiment() -> Workload:
    """distilgpt2, rewarded by a classifier's logit margin. No subject is in two splits."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def rate_sentiment(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        texts = list(map(str.__add__, prompts, completions, strict=True))
        distinct = list(dict.fromkeys(texts))
        logits = classifier(**tokenizer(distinct, padding=True, return_tensors="pt")).logits
        margins = dict(zip(distinct, (logits[:, 1] - logits[:, 0]).tolist(), strict=True))
        return [margins[text] for text in texts]

    splits = {
        split: [{"prompt": each.format(word)} for word in words.split() for each in TEMPLATES]
        for split, words in SUBJECTS.items()
    }
    return Workload(*load_model("distilbert/distilgpt2"), rate_sentiment, 10, **splits)


def load_arithmetic() -> Workload:
    """SmolLM2-135M-Instruct, rewarded for a right and short answer to a sum."""

    def rate_answer(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
        texts = [messages[0]["content"] for messages in completions]
        return [
            (re.findall(r"\d+", text)[-1:] == [str(expected)]) - min(len(text), 45) / 50
            for text, expected in zip(texts, answer, strict=True)
        ]

    system = {"role": "system", "content": "Be helpful."}
    rows = [
        {"prompt": [system, {"role": "user", "content": f"What is {a} plus {b}?"}], "answer": a + b}
        for a in range(1, 13)
        for b in range(1, 13)
    ]
    random.Random(0).shuffle(rows)
    model, tokenizer = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    return Workload(model, tokenizer, rate_answer, 12, rows[56:], rows[:24], rows[24:56])
