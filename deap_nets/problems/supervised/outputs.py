"""Convert a classifier's outputs, which may be logits or probabilities, to one logit per class."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from deap_nets.forward.network import Network

# With "sigmoids", each output is the probability of an independent label.
Link = Literal["logits", "probabilities", "sigmoids"]
MIN_PROBABILITY = torch.finfo(torch.float32).tiny


def detect_link(network: Network, x: Tensor) -> Link:
    """Detect a final softmax or sigmoid: no weights move the outputs on `x` outside [0, 1].

    Outputs that are only ever 0 or 1 come from a step function, and are treated as logits. Large
    inputs saturate a softmax too, so one of the genomes that are tried is all zeros.
    """
    genes = torch.cat([network.sample_trial_genomes(2, scale) for scale in (1, -1, 10, -10)])
    genes = torch.cat([genes, torch.zeros_like(genes[:1])])
    with torch.no_grad(), network.use_exact_kernels():
        outputs = network.bind(network.layout.unpack(genes))(network.stem(x.clone()))
    is_bounded = not ((outputs < 0) | (outputs > 1)).any()
    return "probabilities" if is_bounded and ((outputs > 0) & (outputs < 1)).any() else "logits"


def to_logits(outputs: Tensor, link: Link, rows_axis: int = 0) -> Tensor:
    """Return a logit for each class in the last axis.

    Args:
        outputs: The model's outputs. A single output refers to the second of two classes.
        link: What the outputs represent.
        rows_axis: The axis of `outputs` that indexes the rows.
    """
    if link == "sigmoids":
        return _log_probabilities(outputs) - _log_probabilities(1 - outputs)
    if outputs.ndim == rows_axis + 1:
        outputs = outputs.unsqueeze(-1)
    if outputs.shape[-1] == 1:  # concatenate transposed, so that the rows stay contiguous
        second = outputs.mT
        both = (
            F.pad(second, (0, 0, 1, 0)) if link == "logits" else torch.cat([1 - second, second], -2)
        )
        outputs = both.mT
    return outputs if link == "logits" else _log_probabilities(outputs)


def _log_probabilities(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=MIN_PROBABILITY).log()
