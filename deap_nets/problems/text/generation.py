"""Greedy decoding with a Hugging Face causal model, and the loss of its completions."""

from collections.abc import Sequence
from itertools import batched
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deap_nets.errors import InputError
from deap_nets.problems.text.prompts import Row
from deap_nets.problems.text.rewards import Completion

# The target that `cross_entropy` skips.
IGNORED_TARGET = -100
# The logits of this many tokens are held at a time.
MAX_LOGIT_ROWS = 512


class TextGenerator:
    """Turns rows into completions, without modifying the tokenizer or the model's configuration.

    Attributes:
        stop_ids: The tokens that end a completion.
    """

    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        self.tokenizer, self.device = tokenizer, device
        configured = model.generation_config.eos_token_id
        stop_ids = [
            tokenizer.eos_token_id,
            *(configured if type(configured) is list else [configured]),
        ]
        self.stop_ids = [each for each in dict.fromkeys(stop_ids) if each is not None]
        self.padding_id = next(iter(self.stop_ids), 0)  # padding is always masked
        self.max_length = getattr(model.config, "max_position_embeddings", None) or inf

    def encode_prompt(self, row: Row) -> list[int]:
        """Return the tokens of a row's prompt, with the chat template for a conversation."""
        prompt, tokenizer = row["prompt"], self.tokenizer
        if isinstance(prompt, str):
            has_start_token = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            token_ids = tokenizer(prompt, add_special_tokens=not has_start_token)["input_ids"]
        elif tokenizer.chat_template is None:
            raise InputError("The tokenizer has no chat_template, so prompts must be strings.")
        else:
            encoded = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
            token_ids = encoded["input_ids"]
        if not token_ids:
            raise InputError(f"The prompt {prompt!r} has no tokens.")
        return token_ids

    def require_valid_prompts(self, rows: Sequence[Row], max_new_tokens: int) -> None:
        """Raise `InputError` if a prompt is empty, or leaves no room for its completion."""
        longest = max(len(self.encode_prompt(row)) for row in rows)
        if longest + max_new_tokens > self.max_length:
            raise InputError(
                f"A prompt of {longest} tokens and max_new_tokens={max_new_tokens} exceed the "
                f"model's {self.max_length} positions. Shorten the prompts or the completions."
            )

    def generate(self, model: Any, rows: Sequence[Row], max_new_tokens: int) -> list[Completion]:
        """Return the greedy completion of each row, from a module or a block of candidates."""
        prompts = list(map(self.encode_prompt, rows))
        generated = self._generate_tokens(model, prompts, max_new_tokens)
        texts = self.tokenizer.batch_decode(generated, skip_special_tokens=True)
        return list(map(Completion, rows, prompts, generated, texts, strict=True))

    def run_short_call(self, model: Any, rows: Sequence[Row]) -> None:
        """Call the model as `generate` does, with two tokens of each prompt and two new ones."""
        self._generate_tokens(model, [self.encode_prompt(row)[-2:] for row in rows], 2)

    def predict_tokens(self, model: Any, completions: Sequence[Completion]) -> Tensor:
        """Return the model's next-token probabilities before each token of the completions."""
        logits, targets = self._compute_logits(model, completions)
        return logits[targets != IGNORED_TARGET].softmax(dim=1)

    def compute_losses(self, model: Any, completions: Sequence[Completion]) -> list[float]:
        """Return each completion's mean cross-entropy per token under a model."""
        keys = [(*each.prompt_ids, None, *each.token_ids) for each in completions]
        distinct = list(dict(zip(keys, completions, strict=True)).values())
        longest = max(len(each.token_ids) for each in distinct)
        losses = [
            float(F.cross_entropy(logits, targets))
            for chunk in batched(distinct, max(1, MAX_LOGIT_ROWS // longest), strict=False)
            for logits, targets in zip(*self._compute_logits(model, chunk), strict=True)
        ]
        loss_by_key = dict(zip(dict.fromkeys(keys), losses, strict=True))
        return [loss_by_key[key] for key in keys]

    def _generate_tokens(
        self, model: Any, prompts: Sequence[list[int]], max_new_tokens: int
    ) -> list[list[int]]:
        token_ids, mask = self._pad_left(prompts)
        sequences = model.generate(
            input_ids=token_ids,
            attention_mask=mask,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            eos_token_id=self.stop_ids or None,
            pad_token_id=self.padding_id,
        )
        return list(map(self._truncate, sequences[:, token_ids.shape[1] :].tolist()))

    def _compute_logits(
        self, model: Any, completions: Sequence[Completion]
    ) -> tuple[Tensor, Tensor]:
        """Return the logits that predict each generated token, and those tokens."""
        token_ids, mask = self._pad_left([e.prompt_ids + e.token_ids for e in completions])
        targets, target_mask = self._pad_left([each.token_ids for each in completions])
        length = targets.shape[1]
        outputs = model(
            input_ids=token_ids[:, :-1],
            attention_mask=mask[:, :-1],
            position_ids=(mask[:, :-1].cumsum(1) - 1).clamp(min=0),
            logits_to_keep=length,
            use_cache=False,
        )
        return outputs.logits[:, -length:].float(), targets.where(
            target_mask.bool(), IGNORED_TARGET
        )

    def _pad_left(self, sequences: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Return a matrix of tokens and its attention mask."""
        width = max(map(len, sequences))
        padded = [[self.padding_id] * (width - len(each)) + each for each in sequences]
        mask = [[0] * (width - len(each)) + [1] * len(each) for each in sequences]
        return torch.tensor(padded, device=self.device), torch.tensor(mask, device=self.device)

    def _truncate(self, token_ids: list[int]) -> list[int]:
        """Remove the padding after the first stop token."""
        ends = (index + 1 for index, token in enumerate(token_ids) if token in self.stop_ids)
        return token_ids[: next(ends, None)]
