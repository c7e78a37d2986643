"""Tune a language model with a sequential evolution strategy or TRL's GRPO.

Each function trains a copy of the workload's model until `should_stop(get_model)` is true, and
returns its number of steps.
"""

import random
import tempfile
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import transformers
from language_tasks import Workload
from scipy.stats import zscore

StopCondition = Callable[[Callable[[], Any]], bool]


def get_block_matrices(model: Any) -> list[torch.nn.Parameter]:
    """Return the matrices of GPT-2's blocks, which are the weights that `evolve` trains."""
    return [each for each in model.transformer.h.parameters() if each.ndim == 2]


@torch.no_grad()
def train_sequential(
    workload: Workload,
    seed: int,
    should_stop: StopCondition,
    *,
    sigma: float,
    rate: float,
    population: int,
    prompt_count: int,
) -> int:
    """Write antithetic Gaussian noise into the weights, for one candidate at a time.

    `sigma` is relative to each matrix's root mean square, and `rate` is relative to `sigma`.
    """
    model, generator, step_count = deepcopy(workload.model), random.Random(seed), 0
    matrices = get_block_matrices(model)
    means = [each.clone() for each in matrices]
    sigmas = [sigma * float(each.square().mean().sqrt()) for each in matrices]
    # A generation's noise is stored, since drawing it again for the update is slower.
    noises = [list(map(torch.empty_like, means)) for _ in range(population // 2)]
    torch.manual_seed(seed)
    while not should_stop(lambda: model):
        rows, rewards = generator.sample(workload.train, prompt_count), []
        for pair_noise in noises:
            for noise, scale in zip(pair_noise, sigmas, strict=True):
                noise.normal_(std=scale)
            for sign in (1, -1):
                for matrix, mean, noise in zip(matrices, means, pair_noise, strict=True):
                    torch.add(mean, noise, alpha=sign, out=matrix)
                rewards.append(workload.complete(model, rows)[2].mean())
        utilities = np.nan_to_num(zscore(rewards)) * rate / (2 * population) ** 0.5
        for weight, pair_noise in zip(utilities[::2] - utilities[1::2], noises, strict=True):
            for mean, noise in zip(means, pair_noise, strict=True):
                mean.add_(noise, alpha=weight)
        for matrix, mean in zip(matrices, means, strict=True):
            matrix.copy_(mean)
        step_count += 1
    return step_count


def train_grpo(
    workload: Workload,
    seed: int,
    should_stop: StopCondition,
    *,
    rate: float,
    prompt_count: int,
    temperature: float,
) -> int:
    """Run TRL's GRPO on all weights, with 8 sampled completions for each prompt."""
    import datasets
    import trl

    class StopCallback(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = should_stop(model.eval)

    model = deepcopy(workload.model)
    with tempfile.TemporaryDirectory() as output_directory:
        config = trl.GRPOConfig(
            output_directory,
            learning_rate=rate,
            lr_scheduler_type="constant",
            per_device_train_batch_size=8 * prompt_count,
            num_generations=8,
            temperature=temperature,
            max_completion_length=workload.max_new_tokens,
            max_steps=10_000,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            disable_dropout=True,
            disable_tqdm=True,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            seed=seed,
        )
        trainer = trl.GRPOTrainer(
            model,
            workload.reward_function,
            config,
            datasets.Dataset.from_list(workload.train),
            processing_class=workload.tokenizer,
            callbacks=[StopCallback()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.state.global_step
