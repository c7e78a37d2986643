"""The problem that scores a language model by the reward of its greedy completions."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainerState

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.executors.base import Executor
from deap_nets.forward.candidate_weights import ParameterSlots
from deap_nets.forward.copying import copy_to_cpu, get_shareable_parameters, upcast_half_precision
from deap_nets.genomes.candidates import Candidates, materialize_genomes
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.noise import Noise
from deap_nets.problems.batches import Batch, BatchSpec
from deap_nets.problems.black_box.vectorized import VectorizedProblem
from deap_nets.problems.objectives import Objective
from deap_nets.problems.simulation import RunContext, Simulator
from deap_nets.problems.text.calibration import LanguageModelCodec, LanguageModelLayout
from deap_nets.problems.text.generation import TextGenerator
from deap_nets.problems.text.prompts import PromptSplits, Row
from deap_nets.problems.text.rewards import Completion, RewardFunction, compute_rewards
from deap_nets.system.randomness import preserve_generators, seed_all

VALIDATION_INTERVAL = 10
# One model completes this many prompts in a call.
MAX_PROMPTS_PER_CALL = 64
CALIBRATION_PROMPTS, MAX_CALIBRATION_TOKENS = 8, 16
# If no completion of a batch gets a reward, a generation tries up to this many batches.
MAX_BATCH_ATTEMPTS = 8


class TextSettings(NamedTuple):
    """The arguments of `TextGeneration`, validated."""

    prompts: PromptSplits
    reward_functions: Sequence[RewardFunction]
    tokenizer: Any
    max_new_tokens: int
    divergence_penalty: float


class TextProblem(VectorizedProblem):
    """All candidates complete the same prompts in one call. `module` keeps the first weights.

    Attributes:
        step: The number of the latest training batch.
    """

    kind = "text"
    layout_class = LanguageModelLayout
    state_attributes = (*VectorizedProblem.state_attributes, "step")
    layout: LanguageModelLayout
    codec: LanguageModelCodec

    def __init__(
        self,
        module: nn.Module,
        simulator: Simulator,
        settings: TextSettings,
        outputs: Sequence[Objective],
        config: Config,
    ) -> None:
        super().__init__(module, simulator, compute_rewards, outputs, config)
        self.settings, self.is_noisy, self.step, self.max_steps = settings, True, 0, 0
        self.task = f"text generation, rewarded by {simulator.name}"
        if config.objectives is None:
            self.objectives = self.outputs[:1]
        self.reported = tuple(dict.fromkeys([*self.objectives, *self.outputs]))
        for name, parameter in get_shareable_parameters(module).items():
            self.module.get_parameter(name).data = parameter.detach().to(self.device)
        # Most processors multiply 16-bit matrices several times more slowly.
        self._half_dtypes = upcast_half_precision(self.module) if self.device.type == "cpu" else {}
        self.codec = LanguageModelCodec(
            self.layout, self.module, config, bool(settings.divergence_penalty)
        )
        self.generator = TextGenerator(self.module, settings.tokenizer, self.device)
        rows = [row for split in settings.prompts for row in split]
        self.generator.require_valid_prompts(rows, settings.max_new_tokens)
        self._planned_shapes: set[tuple[int, int]] = set()
        self._validation_completions: dict[tuple[bytes, int], list[Completion]] = {}
        self._latest_completion: Completion | None = None
        self._has_warned = False

    @property
    def validation_interval(self) -> int:
        return VALIDATION_INTERVAL

    def start(self, context: RunContext) -> None:
        super().start(context)
        self.max_steps = context.generations or 0

    @torch.no_grad()
    def detect_noise(self) -> None:
        """Check the reward functions on the first model, and calibrate the noise."""
        if self.codec.is_calibrated:  # the run is resumed
            return
        parameters = {name: self.module.get_parameter(name) for name in self.layout.shapes}
        rewards, errors = self._compute_rewards(self._complete_validation_prompts(parameters))
        if np.isnan(rewards).all():
            message = (
                f"reward_function returned None or NaN for all {len(rewards)} validation prompts."
            )
            raise errors[0] if errors else InputError(message)
        rows = self.settings.prompts.train[:CALIBRATION_PROMPTS]
        token_count = min(self.settings.max_new_tokens, MAX_CALIBRATION_TOKENS)
        with self.layout.measure_input_directions(self.module):
            completions = self.generator.generate(self.module, rows, token_count)
        expected = self.generator.predict_tokens(self.module, completions)
        self.layout.calibrate_scales(partial(self._measure_distance, completions, expected))
        self.codec.is_calibrated = True

    def count_samples(self, batch: BatchSpec) -> int:
        return len(self._get_rows(batch))

    def count_report_samples(self) -> int:
        return self.count_samples(None) + self.count_samples("validation") + self.test_seed_count

    def score_in_blocks(
        self,
        candidates: Candidates,
        batch: BatchSpec,
        objectives: Sequence[Objective],
        executor: Executor | None = None,
    ) -> Array:
        if not isinstance(batch, Batch):
            return super().score_in_blocks(candidates, batch, objectives, executor)
        self.step = batch.number
        for attempt in range(MAX_BATCH_ATTEMPTS):
            other = batch._replace(seed=batch.seed + attempt)
            scores = super().score_in_blocks(candidates, other, objectives, executor)
            if np.isfinite(scores[:, 0]).any():
                break
        return scores

    @torch.no_grad()
    def score(
        self,
        candidates: Candidates,
        batch: BatchSpec,
        objectives: Sequence[Objective] | None = None,
    ) -> Array:
        rows = self._get_rows(batch)
        if len(candidates) > 1 and batch != "validation":
            means = self._score_completions(self._complete_block(candidates, rows), len(candidates))
        else:
            genomes = map(torch.from_numpy, materialize_genomes(candidates))
            means = np.concatenate(
                [self._score_model(self.layout.unpack(g), batch) for g in genomes]
            )
        return self.select_columns(candidates, means, objectives or self.objectives)

    def get_history_columns(self) -> dict[str, float | str]:
        if (latest := self._latest_completion) is None:
            return {}
        prompt = latest.row["prompt"]
        text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        return {"sample_prompt": text, "sample_completion": latest.text}

    def to_model(self, weights: Genes) -> nn.Module:
        values = self.layout.unpack(torch.from_numpy(weights))
        return copy_to_cpu(self.module, values, self._half_dtypes, is_independent=True)

    def view_as_model(self, weights: Genes) -> nn.Module:
        """Return `to_model` without copying parameters that need no conversion."""
        values = self.layout.unpack(torch.from_numpy(weights))
        return copy_to_cpu(self.module, values, self._half_dtypes, is_independent=False)

    @torch.no_grad()
    def report(self, model: nn.Module) -> tuple[dict[str, float], dict[str, Array]]:
        parameters = {name: model.get_parameter(name) for name in self.layout.shapes}
        test_completions = self._complete(
            parameters, self.settings.prompts.test[: self.test_seed_count]
        )
        scores = {
            "train": self._score_model(parameters, None),
            "validation": self._score_model(parameters, "validation"),
            "test": self._score_completions(test_completions, 1),
        }
        metrics = {
            f"{split}_{output.name}": float(value)
            for split, (row,) in scores.items()
            for output, value in zip(self.outputs, row, strict=True)
        }
        return metrics, {}

    def _get_rows(self, batch: BatchSpec) -> list[Row]:
        """Return a batch's prompts. For None, they are a fixed sample of the training prompts."""
        train, validation, _ = self.settings.prompts
        if isinstance(batch, Batch):
            return [train[index] for index in batch.rows(len(train))]
        return (validation if batch == "validation" else train)[: self.validation_seed_count]

    def _score_model(self, parameters: Mapping[str, Tensor], batch: BatchSpec) -> Array:
        if batch != "validation":
            return self._score_completions(self._complete(parameters, self._get_rows(batch)), 1)
        completions = self._complete_validation_prompts(parameters)
        self._latest_completion = completions[0]
        return self._score_completions(completions, 1)

    def _complete_block(self, candidates: Candidates, rows: list[Row]) -> list[Completion]:
        model, all_rows = self.bind_candidates(candidates), rows * len(candidates)
        if (shape := (len(candidates), len(rows))) not in self._planned_shapes:
            # The first call is repeated several times to select its path, so it is a short one.
            self.generator.run_short_call(model, all_rows)
            self._planned_shapes.add(shape)
        return self.generator.generate(model, all_rows, self.settings.max_new_tokens)

    def _complete(self, parameters: Mapping[str, Tensor], rows: list[Row]) -> list[Completion]:
        generate = partial(self.generator.generate, max_new_tokens=self.settings.max_new_tokens)
        with self._use_parameters(parameters) as model:
            chunks = batched(rows, MAX_PROMPTS_PER_CALL, strict=False)
            return [completion for chunk in chunks for completion in generate(model, chunk)]

    def _complete_validation_prompts(self, parameters: Mapping[str, Tensor]) -> list[Completion]:
        """Generate once for each set of weights. The best model's reward is measured repeatedly."""
        digest, rows = hashlib.sha256(), self._get_rows("validation")
        for values in parameters.values():
            digest.update(values.float().contiguous().numpy(force=True).data)
        if (key := (digest.digest(), len(rows))) not in self._validation_completions:
            self._validation_completions[key] = self._complete(parameters, rows)
        return self._validation_completions[key]

    @contextmanager
    def _use_parameters(self, parameters: Mapping[str, Tensor]) -> Iterator[nn.Module]:
        originals = map(self.module.get_parameter, parameters)
        pairs = zip(originals, parameters.values(), strict=True)
        with ParameterSlots(self.module).substitute({id(old): new.to(old) for old, new in pairs}):
            yield self.module

    def _score_completions(self, completions: list[Completion], candidate_count: int) -> Array:
        """Return each candidate's mean `outputs` over its completions that have a reward."""
        self.call_count += len(completions)
        rewards, errors = self._compute_rewards(completions)
        if errors and not self._has_warned:
            message = f"reward_function raised {errors[0]!r}. Such completions get no reward."
            warnings.warn(message, stacklevel=2)
            self._has_warned = True
        columns = [rewards]
        if penalty := self.settings.divergence_penalty:
            losses = np.array(self.generator.compute_losses(self.module, completions))
            columns = [rewards - penalty * losses, losses, rewards]
        values = np.stack(columns, axis=1).reshape(candidate_count, -1, len(columns))
        return np.ma.masked_invalid(values).mean(axis=1).filled(np.nan)

    def _compute_rewards(self, completions: list[Completion]) -> tuple[Array, list[Exception]]:
        # Under a time limit, the number of generations is unknown.
        state = TrainerState(global_step=self.step, max_steps=max(self.max_steps, self.step, 1))
        with preserve_generators():
            seed_all(self.seed << 64 | self.step)
            return compute_rewards(self.settings.reward_functions, completions, state)

    def _measure_distance(
        self, completions: list[Completion], expected: Tensor, seed: int
    ) -> float:
        """Return how far noise of size 1 moves the probabilities of the completions' tokens."""
        genes = self.layout.read(self.module).to(self.device)
        Noise(self.codec, self.device).accumulate_noise(genes, genes, np.array([seed]), np.ones(1))
        with self._use_parameters(self.layout.unpack(genes)) as model:
            actual = self.generator.predict_tokens(model, completions)
        return float(actual.sub_(expected).abs_().sum(dim=1).mean()) / 2
