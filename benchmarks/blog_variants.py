"""The blog's whole recipe and the variant in its repository, in a loop compiled with numba.

A child differs from its parent in few genes, so its logits are the parent's plus a sparse update.
That makes 13.5 million generations take minutes. `--check` compares this program with the preset.
"""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from common import format_percent, load_or_compute, print_table
from numba import njit

import deap_nets as dn
from deap_nets.data.named import read_torchvision
from deap_nets.genomes.individual import Array
from deap_nets.genomes.kernels import exp2, random_bits, to_uniform

ISLAND_COUNT, POPULATION_SIZE, BATCH_SIZE, LOCAL_EPOCHS, MUTATION_SIZE = 4, 4, 16, 10, 0.001
CLASS_COUNT, PIXEL_COUNT = 10, 784
INPUT_COUNT = PIXEL_COUNT + 1  # the last input is always 1, for the bias
PADDED_INPUT_COUNT = 800  # keeps each row of a batch aligned for SIMD
GENE_COUNT = CLASS_COUNT * INPUT_COUNT
LOG2_E = np.float32(1 / np.log(2))
f32 = np.float32


class Variant(NamedTuple):
    mutation_probability: float = 0.01
    uses_sigmoids: bool = False
    validation_fraction: float = 0.1
    round_count: int = 100


VARIANTS = {
    "post": Variant(),
    "repository": Variant(0.001, uses_sigmoids=True, validation_fraction=0.05),
    "low-probability": Variant(mutation_probability=0.001),
    "sigmoids": Variant(uses_sigmoids=True),
    "longer": Variant(round_count=300),
}


@njit(fastmath=True, error_model="numpy")
def compute_losses(logits: Array, labels: Array, uses_sigmoids: bool) -> Array:
    """Return each column's squared error after normalising its outputs. It overwrites `logits`."""
    totals, errors = np.zeros(labels.size, f32), np.zeros(labels.size, f32)
    for label in range(CLASS_COUNT):
        for column in range(labels.size):
            odds = exp2(logits[label, column] * LOG2_E)
            logits[label, column] = odds / (f32(1) + odds) if uses_sigmoids else odds
            totals[column] += logits[label, column]
    for label in range(CLASS_COUNT):
        for column in range(labels.size):
            error = logits[label, column] / totals[column] - f32(labels[column] == label)
            errors[column] += error * error
    return errors


@njit(fastmath=True, error_model="numpy")
def compute_logits(weights: Array, inputs: Array, logits: Array) -> None:
    """Write `weights @ inputs.T` to `logits`. At this size it is faster than BLAS."""
    for row in range(0, BATCH_SIZE, 4):
        for label in range(0, CLASS_COUNT, 2):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = f32(0)
            for pixel in range(PIXEL_COUNT):
                a, b = weights[label, pixel], weights[label + 1, pixel]
                x0, x1 = inputs[row, pixel], inputs[row + 1, pixel]
                x2, x3 = inputs[row + 2, pixel], inputs[row + 3, pixel]
                a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
                b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
            for offset, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                logits[label, row + offset] = a + weights[label, PIXEL_COUNT]
                logits[label + 1, row + offset] = b + weights[label + 1, PIXEL_COUNT]


@njit(inline="always")
def draw_mutation(seed: int, index: int) -> tuple[Any, Any, Any]:
    """Return the class, the input and the size of a child's mutation number `index`."""
    gene = (np.uint64(random_bits(seed, 2 * index)) * np.uint64(GENE_COUNT)) >> np.uint64(32)
    step = f32(2 * MUTATION_SIZE) * (to_uniform(random_bits(seed, 2 * index + 1)) - f32(0.5))
    return gene // np.uint64(INPUT_COUNT), gene % np.uint64(INPUT_COUNT), step


@njit(fastmath=True, error_model="numpy")
def evolve_epoch(
    weights: Array,
    pixels: Array,
    labels: Array,
    seeds: Array,
    mutation_counts: Array,
    uses_sigmoids: bool,
) -> None:
    """Run a generation on each batch of rows, in place. A seed and a count define each child."""
    inputs = np.ones((BATCH_SIZE, PADDED_INPUT_COUNT), f32)
    parent_logits = np.empty((CLASS_COUNT, BATCH_SIZE), f32)
    # These have a column for each row of each child.
    logits = np.empty((CLASS_COUNT, POPULATION_SIZE * BATCH_SIZE), f32)
    column_labels = np.empty(POPULATION_SIZE * BATCH_SIZE, np.int32)
    losses = np.empty(POPULATION_SIZE)
    for generation in range(len(seeds)):
        start = generation * BATCH_SIZE
        for row in range(BATCH_SIZE):
            image = pixels[start + row]
            for pixel in range(PIXEL_COUNT):
                inputs[row, pixel] = f32(image[pixel]) * f32(2 / 255) - f32(1)
        compute_logits(weights, inputs, parent_logits)
        for child in range(POPULATION_SIZE):
            first = np.uint64(child * BATCH_SIZE)
            for row in range(BATCH_SIZE):
                column_labels[child * BATCH_SIZE + row] = labels[start + row]
                for label in range(CLASS_COUNT):
                    logits[label, child * BATCH_SIZE + row] = parent_logits[label, row]
            for index in range(mutation_counts[generation, child]):
                output, source, step = draw_mutation(seeds[generation, child], index)
                for row in range(BATCH_SIZE):
                    logits[output, first + np.uint64(row)] += step * inputs[row, source]
        errors = compute_losses(logits, column_labels, uses_sigmoids)
        losses[:] = 0
        for column in range(errors.size):
            losses[column // BATCH_SIZE] += errors[column]
        best = losses.argmin()
        for index in range(mutation_counts[generation, best]):
            output, source, step = draw_mutation(seeds[generation, best], index)
            weights[output, source] += step


def evaluate_split(weights: Array, split: Any, uses_sigmoids: bool) -> tuple[float, float]:
    """Return the mean loss and the accuracy on a split."""
    logits = weights[:, :-1] @ split.x.flatten(1).numpy().T + weights[:, -1:]
    labels = split.y.numpy().astype(np.int32)
    accuracy = float((logits.argmax(axis=0) == labels).mean())
    return float(compute_losses(logits, labels, uses_sigmoids).mean()), accuracy


def run_recipe(
    data: dn.Dataset, variant: Variant, round_count: int, epoch_count: int, seed: int
) -> dict[str, Any]:
    """Return the prototype's validation scores after each round, and its final test accuracy."""
    start_time, rng = time.process_time(), np.random.default_rng(seed)
    pixels = ((data.train.x.flatten(1) + 1) * 127.5).round().to(torch.uint8).numpy()
    labels, shape = data.train.y.numpy(), (len(pixels) // BATCH_SIZE, POPULATION_SIZE)
    evaluate = partial(evaluate_split, uses_sigmoids=variant.uses_sigmoids)
    prototype = (rng.uniform(-1, 1, (CLASS_COUNT, INPUT_COUNT)) / PIXEL_COUNT).astype(f32)
    history, shuffled = [], np.empty_like(pixels)
    for _ in range(round_count):
        champions = [prototype.copy() for _ in range(ISLAND_COUNT)]
        for weights in champions * epoch_count:
            order = rng.permutation(len(pixels))
            pixels.take(order, axis=0, out=shuffled, mode="clip")
            seeds = rng.integers(2**62, size=shape)
            counts = rng.binomial(GENE_COUNT, variant.mutation_probability, shape)
            evolve_epoch(weights, shuffled, labels[order], seeds, counts, variant.uses_sigmoids)
        first, second, *_ = sorted(champions, key=lambda each: evaluate(each, data.validation))
        prototype = np.where(rng.random(prototype.shape) < 0.5, first, second)
        history.append(evaluate(prototype, data.validation))
    return {
        "validation": history,
        "test_accuracy": evaluate(prototype, data.test)[1],
        "cpu_seconds": time.process_time() - start_time,
    }


def load_with_last_rows_held_out(data_name: str, fraction: float) -> dn.Dataset:
    """Return a data set whose validation rows are the last of the official training file."""
    (x, y), test = (
        (torch.from_numpy(images).float() / 127.5 - 1, torch.from_numpy(labels))
        for images, labels in read_torchvision(data_name)[0].values()
    )
    end = len(x) - round(fraction * len(x))
    return dn.Dataset(train=(x[:end], y[:end]), validation=(x[end:], y[end:]), test=test)


def run_variant(data_name: str, variant_name: str, split: str, seed: int) -> dict[str, Any]:
    variant = VARIANTS[variant_name]
    if split == "last":
        data = load_with_last_rows_held_out(data_name, variant.validation_fraction)
    else:
        data = dn.load_data(data_name, validation=variant.validation_fraction)
    return run_recipe(data, variant, variant.round_count, LOCAL_EPOCHS, seed)


def compare_with_preset(seeds: list[int]) -> None:
    """Print both programs' validation scores after two rounds of one local epoch on MNIST."""
    data, rows = dn.load_data("mnist"), []
    options = {"generations": 2, "local_epochs": 1, "processes": 1, "progress": False}
    for seed in seeds:
        model = dn.evolve(torch.nn.Linear(784, 10), data, preset="blog", seed=seed, **options).model
        weights = torch.cat([model.weight, model.bias[:, None]], dim=1).numpy(force=True)
        compiled_scores = run_recipe(data, VARIANTS["post"], 2, 1, seed)["validation"][-1]
        preset_scores = evaluate_split(weights, data.validation, uses_sigmoids=False)
        for name, (loss, accuracy) in {"preset": preset_scores, "numba": compiled_scores}.items():
            rows.append([name, seed, loss, format_percent([accuracy])])
    print_table(["program", "seed", "validation loss", "validation %"], rows)


def main() -> None:
    data_names = ["mnist", "fashion-mnist"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=data_names, default=data_names)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--split", choices=["last", "random"], default="last", help="of validation")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--check", action="store_true", help="compare with the preset")
    arguments = parser.parse_args()
    if arguments.check:
        compare_with_preset(arguments.seeds)
        return

    def measure(data_name: str, variant_name: str) -> list[str]:
        runs = [
            load_or_compute(
                f"blog-variants/{data_name}-{variant_name}-{arguments.split}-{seed}",
                partial(run_variant, data_name, variant_name, arguments.split, seed),
            )
            for seed in arguments.seeds
        ]
        validation = format_percent(run["validation"][-1][1] for run in runs)
        return [
            data_name,
            variant_name,
            validation,
            format_percent(run["test_accuracy"] for run in runs),
        ]

    rows = (measure(name, variant) for variant in arguments.variants for name in arguments.data)
    print_table(["data", "variant", "validation %", "test %"], rows)


if __name__ == "__main__":
    main()
