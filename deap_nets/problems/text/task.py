"""`TextGeneration`: prompts and a reward function in place of a data set."""

import hashlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import inf
from numbers import Real
from typing import Any

from torch import nn

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.problems.black_box.box import resolve_module
from deap_nets.problems.black_box.outputs import define_outputs
from deap_nets.problems.simulation import SimulationProblem, Simulator
from deap_nets.problems.text.prompts import read_rows, serialize_prompt, split_rows
from deap_nets.problems.text.rewards import RewardFunction, compute_rewards


@dataclass(eq=False, repr=False)
class TextGeneration(Simulator):
    """A reward on the greedy completions of a Hugging Face causal language model.

    Args:
        prompts: Strings, conversations (lists of messages), or a data set with the column "prompt".
        reward_function: A function as TRL calls it, or a list of them, whose rewards are added. It
            gets the keywords `prompts`, `completions`, `completion_ids`, `trainer_state` and each
            further column, and returns a number or None for each completion.
        tokenizer: The model's tokenizer.
        max_new_tokens: The length of the longest completion.
        validation_prompts: They choose the returned model. Default: 15% of `prompts`, at most 32.
        test_prompts: They are completed once, at the end. Default: 15% of `prompts`, at most 64.
        divergence_penalty: The weight of a completion's loss under the first model, in nats per
            token, which is subtracted from its reward.

    Attributes:
        splits: The rows of the training, validation and test prompts.

    Raises:
        InputError: An argument has the wrong type or value, or the prompts are too few to split.
    """

    kind = "TextGeneration"

    prompts: Any
    reward_function: RewardFunction | Sequence[RewardFunction]
    _: KW_ONLY
    tokenizer: Any
    max_new_tokens: int = 32
    validation_prompts: Any = None
    test_prompts: Any = None
    divergence_penalty: float = 0.0
    validation_seeds: int = field(default=1, init=False)
    test_seeds: int = field(default=1, init=False)
    measure_ranges: Sequence[tuple[float, float]] = field(default=(), init=False)

    def __post_init__(self) -> None:
        given = self.reward_function
        self.reward_functions = list(given) if isinstance(given, Sequence) else [given]
        self._validate_arguments()
        held_out = {
            "validation_prompts": self.validation_prompts,
            "test_prompts": self.test_prompts,
        }
        self.splits = split_rows(
            read_rows(self.prompts, "prompts"),
            *(None if rows is None else read_rows(rows, name) for name, rows in held_out.items()),
        )
        self.validation_seeds, self.test_seeds = len(self.splits.validation), len(self.splits.test)

    @property
    def name(self) -> str:
        names = (getattr(each, "__name__", type(each).__name__) for each in self.reward_functions)
        return " + ".join(names)

    @property
    def output_names(self) -> list[str]:
        return ["penalized_reward" if self.divergence_penalty else "reward"]

    def is_trained_model(self, model: nn.Module | str) -> bool:
        return True

    def compute_fingerprint(self) -> str:
        prompts = [list(map(serialize_prompt, split)) for split in self.splits]
        digest = hashlib.sha256(repr(prompts).encode()).hexdigest()[:16]
        return f"prompts with the hash {digest} and the objective {self.output_names[0]}"

    def create_problem(self, model: nn.Module | str, config: Config) -> SimulationProblem:
        # It imports transformers, which is in the extra `hub`.
        from deap_nets.problems.text.problem import TextProblem, TextSettings

        module: Any = resolve_module(model, config)
        if not hasattr(module, "generate") or module.config.is_encoder_decoder:
            raise InputError(
                "TextGeneration needs a causal language model, as from "
                f"AutoModelForCausalLM.from_pretrained, got {type(module).__name__}."
            )
        if config.encoding != "real":
            raise InputError(f"TextGeneration needs encoding='real', got {config.encoding!r}.")
        names = [*self.output_names, *(("loss", "reward") if self.divergence_penalty else ())]
        outputs = define_outputs(compute_rewards, [name != "loss" for name in names], names)
        settings = TextSettings(
            self.splits,
            self.reward_functions,
            self.tokenizer,
            self.max_new_tokens,
            self.divergence_penalty,
        )
        return TextProblem(module, self, settings, outputs, config)

    def _validate_arguments(self) -> None:
        functions = self.reward_functions
        if not functions or any(isinstance(f, nn.Module) or not callable(f) for f in functions):
            raise InputError(
                "reward_function must be a function of completions or a list of them, got "
                f"{self.reward_function!r:.60}. Call a reward model inside such a function."
            )
        if not hasattr(self.tokenizer, "batch_decode"):
            raise InputError(
                f"tokenizer must be one that AutoTokenizer loads, got {self.tokenizer!r:.60}."
            )
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, got {self.max_new_tokens!r}.")
        if not (isinstance(self.divergence_penalty, Real) and 0 <= self.divergence_penalty < inf):
            raise InputError(
                f"divergence_penalty must be finite and >= 0, got {self.divergence_penalty!r}."
            )
