"""Sequence models trained by the default algorithm, beside Adam with backpropagation.

A cell is the test accuracy in percent of the model that validation chose: the median over the
seeds and its range. The script can be stopped and continued.
"""

import argparse
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from common import format_percent, load_or_compute, print_table
from sklearn.datasets import load_digits
from torch import Tensor, nn

import deap_nets as dn

VOCABULARY_SIZE, DOCUMENT_LENGTH, TOPIC_COUNT = 1000, 20, 4
ADAM_STEPS, ADAM_RATES, ADAM_VALIDATION_INTERVAL = 1500, (0.001, 0.003, 0.01, 0.03), 25


class MeanEmbedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY_SIZE, 16), nn.Linear(16, TOPIC_COUNT)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.embedding(tokens.long()).mean(dim=1))


class RecurrentClassifier(nn.Module):
    def __init__(self, layer_type: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.recurrent, self.head = layer_type(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.recurrent(rows)[0][:, -1])


class TransformerClassifier(nn.Module):
    def __init__(self, layer_count: int) -> None:
        super().__init__()
        self.projection = nn.Linear(8, 32)
        self.positions = nn.Parameter(0.02 * torch.randn(8, 32))
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, layer_count), nn.Linear(32, 10)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.encoder(self.projection(rows) + self.positions).mean(dim=1))


def generate_documents() -> dn.Dataset:
    """Return 6,000 token sequences. Each topic has its own random word frequencies."""
    generator = np.random.default_rng(0)
    frequencies = generator.lognormal(0, 0.5, (TOPIC_COUNT, VOCABULARY_SIZE))
    frequencies /= frequencies.sum(axis=1, keepdims=True)
    topics = generator.integers(TOPIC_COUNT, size=6000)
    tokens = [generator.choice(VOCABULARY_SIZE, DOCUMENT_LENGTH, p=frequencies[t]) for t in topics]
    return dn.load_data((torch.tensor(np.array(tokens)), topics))


def load_digit_rows() -> dn.Dataset:
    """Return scikit-learn's digits as sequences of 8 rows of 8 pixels."""
    pixels, labels = load_digits(return_X_y=True)
    return dn.load_data((pixels.reshape(-1, 8, 8) / 16, labels))


CASES: dict[str, tuple[Callable[[], nn.Module], Callable[[], dn.Dataset]]] = {
    "embedding": (MeanEmbedding, generate_documents),
    "lstm": (partial(RecurrentClassifier, nn.LSTM), load_digit_rows),
    "gru": (partial(RecurrentClassifier, nn.GRU), load_digit_rows),
    "transformer-1": (partial(TransformerClassifier, 1), load_digit_rows),
    "transformer-2": (partial(TransformerClassifier, 2), load_digit_rows),
}


@torch.no_grad()
def compute_accuracy(model: nn.Module, split: tuple[Tensor, Tensor]) -> float:
    inputs, labels = split
    return (model(inputs).argmax(dim=1) == labels).double().mean().item()


def train_with_default(case: str, seed: int, time_limit: float) -> float:
    create_model, load_dataset = CASES[case]
    torch.manual_seed(seed)
    options = {"time_limit": time_limit, "seed": seed, "progress": False}
    return dn.evolve(create_model(), load_dataset(), **options).metrics["test_accuracy"]


def train_with_adam(case: str, seed: int) -> float:
    """Return the test accuracy at the learning rate and step with the best validation accuracy."""
    create_model, load_dataset = CASES[case]
    data, snapshots = load_dataset(), []
    inputs, labels = data.train
    for rate in ADAM_RATES:
        torch.manual_seed(seed)
        model = create_model()
        optimizer = torch.optim.Adam(model.parameters(), lr=rate)
        for step in range(1, ADAM_STEPS + 1):
            batch = torch.randint(len(labels), (128,))
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            if step % ADAM_VALIDATION_INTERVAL == 0:
                snapshots.append((compute_accuracy(model, data.validation), deepcopy(model)))
    return compute_accuracy(max(snapshots, key=lambda snapshot: snapshot[0])[1], data.test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=45, help="the default's time limit")
    parser.add_argument("--adam", nargs="*", choices=CASES, default=list(CASES), help="its cases")
    arguments = parser.parse_args()

    def measure_case(case: str) -> list[str]:
        methods = {
            f"default-{arguments.seconds:g}": partial(
                train_with_default, time_limit=arguments.seconds
            ),
            "adam": train_with_adam,
        }
        return [case] + [
            format_percent(
                load_or_compute(f"sequences/{case}-{name}-{seed}", partial(train, case, seed))
                for seed in arguments.seeds
            )
            if name != "adam" or case in arguments.adam
            else ""
            for name, train in methods.items()
        ]

    print_table(["model", "default", "Adam"], map(measure_case, arguments.cases))


if __name__ == "__main__":
    main()
