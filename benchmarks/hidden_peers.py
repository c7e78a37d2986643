"""Train a network on minibatches with EvoTorch, EvoX or Adam, for `hidden.py`.

Each function takes a model, a stream of minibatches and its settings. It returns a step function,
whose argument is the fraction of the time that has elapsed, and a function that returns the
weights. Every learning rate decays linearly to zero.
"""

from collections.abc import Callable, Iterator
from typing import Any

import peers
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.utils import parameters_to_vector

Trainer = tuple[Callable[[float], Any], Callable[[], Tensor]]
Rows = tuple[Tensor, Tensor]
# ClipUp's step has a fixed length, so its learning rate is this many times Adam's.
CLIPUP_RATE_FACTOR = 100


class DiscontinuousActivation(nn.Identity):
    """A discontinuous activation with the gradient of tanh. EvoX accepts it as an `Identity`."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        out = self.function(x.detach())
        return out + (x.tanh() - x.detach().tanh()) if x.requires_grad else out


def iterate_batches(train: Rows, batch_size: int) -> Iterator[Rows]:
    while True:
        for rows in torch.randperm(len(train[0])).split(batch_size):
            yield train[0][rows], train[1][rows]


def create_adam_trainer(model: nn.Module, stream: Iterator[Rows], rate: float) -> Trainer:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(spent: float) -> None:
        optimizer.param_groups[0]["lr"] = rate * (1 - spent)
        peers.train(model, optimizer, [next(stream)])

    return step, lambda: parameters_to_vector(model.parameters()).detach()


def create_evotorch_trainer(
    model: nn.Module,
    stream: Iterator[Rows],
    rate: float,
    noise: float,
    population: int,
    optimizer: str,
) -> Trainer:
    from evotorch.algorithms import PGPE

    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    start = parameters_to_vector(model.parameters()).detach()

    def compute_loss(genes: Tensor, x: Tensor, y: Tensor) -> Tensor:
        parts = zip(shapes.items(), genes.split([s.numel() for s in shapes.values()]), strict=True)
        return F.cross_entropy(functional_call(model, {n: p.view(s) for (n, s), p in parts}, x), y)

    def score_genomes(genomes: Tensor) -> Tensor:
        x, y = next(stream)
        if x.ndim == 2:
            return vmap(compute_loss, (0, None, None))(genomes, x, y)
        # A loop is faster for convolutions.
        return torch.stack([compute_loss(genes, x, y) for genes in genomes])

    problem = peers.evotorch_problem(len(start), score_genomes, initial_bounds=(-1, 1))
    rate *= CLIPUP_RATE_FACTOR if optimizer == "clipup" else 1
    searcher = PGPE(
        problem,
        popsize=population,
        center_init=start,
        stdev_init=noise,
        center_learning_rate=rate,
        stdev_learning_rate=0.1,
        optimizer=optimizer,
    )

    def step(spent: float) -> None:
        searcher.optimizer.param_groups[0]["lr"] = rate * (1 - spent)
        searcher.step()

    return step, lambda: torch.as_tensor(searcher.status["center"]).clone()


def create_evox_trainer(
    model: nn.Sequential, stream: Iterator[Rows], rate: float, noise: float, population: int
) -> Trainer:
    """Use the low-rank ES at rank one, on standardised scores since it subtracts no baseline."""
    # The package exports its full-rank algorithm under this name too.
    from evox.algorithms.so.es_variants.virtual_lora_es import VirtualLoRAES
    from evox.problems.neuroevolution.virtual_lora_problem import VirtualLoRAProblem
    from evox.workflows import StdWorkflow

    class Standardised(nn.Module):
        def forward(self, scores: Tensor) -> Tensor:
            return (scores - scores.mean()) / (scores.std() + 1e-9)

    layers = nn.Sequential(*(layer for layer in model if not isinstance(layer, nn.Flatten)))
    shapes = [tuple(parameter.shape) for parameter in layers.parameters()]
    start = parameters_to_vector(layers.parameters()).detach()
    algorithm = VirtualLoRAES(shapes, 1, population, start, rate, noise, optimizer="adam")
    problem = VirtualLoRAProblem(layers, stream, nn.CrossEntropyLoss(reduction="none"), 1)
    workflow = StdWorkflow(algorithm, problem, fitness_transform=Standardised())

    def step(spent: float) -> None:
        workflow.algorithm.learning_rate.fill_(rate * (1 - spent))
        workflow.step()

    return step, lambda: workflow.algorithm.center.clone()


_RATES, _BATCH_SIZES = [0.01, 0.003, 0.03], [256, 64, 1024]
_ES_CHOICES = {
    "rate": _RATES,
    "noise": [0.02, 0.005, 0.06],
    "batch_size": _BATCH_SIZES,
    "population": [100, 32, 300],
    "whitens": [True, False],
}
# For each peer, the values among which trials on validation data choose.
PEERS: dict[str, tuple[Callable[..., Trainer], dict[str, list[Any]]]] = {
    "evotorch": (create_evotorch_trainer, _ES_CHOICES | {"optimizer": ["adam", "clipup"]}),
    "evox": (create_evox_trainer, _ES_CHOICES),
    "adam": (
        create_adam_trainer,
        {"rate": _RATES[:2], "batch_size": _BATCH_SIZES[:1], "whitens": [True, False]},
    ),
}
