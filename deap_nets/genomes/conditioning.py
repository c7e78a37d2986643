"""Genes that are the weights of the same model on whitened inputs and on targets of unit scale."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.individual import Array
from deap_nets.genomes.whitening import Whitening

# The share of a column's relevance that follows its weights. The remainder is equal for all.
RELEVANCE_SHARE = 0.6


class AffineLayer(NamedTuple):
    """The names of a layer's weight, whose second axis is its inputs, and of its bias."""

    weight: str
    bias: str | None


@dataclass(eq=False)
class Rescaling:
    """Converts standardised outputs to the targets' mean `offset` and deviation `spread`."""

    offset: Tensor
    spread: Tensor

    def apply(self, outputs: Tensor) -> Tensor:
        """Rescale outputs whose last axis is the targets."""
        return outputs * self.spread.to(outputs) + self.offset.to(outputs)


class ConditionedCodec(Codec):
    """A codec whose `decode` folds the conditioning into the model's weights.

    Args:
        plain_codec: The codec without conditioning, whose options are kept.
        input_layers: The layers that absorb `whitening`.
        whitening: The transform of the inputs, if there is one.
        output_layer: The layer that absorbs `rescaling`.
        rescaling: The transform of the outputs, if there is one.
    """

    def __init__(
        self,
        plain_codec: Codec,
        input_layers: list[AffineLayer],
        whitening: Whitening | None,
        output_layer: AffineLayer | None,
        rescaling: Rescaling | None,
    ) -> None:
        vars(self).update(vars(plain_codec))
        self.input_layers, self.whitening = input_layers, whitening
        self.output_layer, self.rescaling = output_layer, rescaling
        self.whitened_weight_names = tuple(
            name for name, _ in input_layers if len(self.layout.shapes[name]) == 2
        )

    def decode(self, genes: Tensor) -> Tensor:
        parameters = self.layout.unpack(genes)
        if whitening := self.whitening:
            for weight, bias in self.input_layers:
                # The inputs' axis goes last, past any axes of a convolution's kernel.
                rows = parameters[weight].movedim(genes.ndim, -1)
                rows = whitening.fold(rows.reshape(-1, rows.shape[-1])).view(rows.shape)
                parameters[weight] = rows.movedim(-1, genes.ndim)
                if bias:
                    parameters[bias] = parameters[bias] - _compute_centre_response(
                        rows, whitening, parameters[bias]
                    )
        if self.output_layer and self.output_layer.bias and self.rescaling:
            weight, bias = self.output_layer.weight, self.output_layer.bias
            parameters[weight] = parameters[weight] * self.rescaling.spread.to(genes)[:, None]
            parameters[bias] = self.rescaling.apply(parameters[bias])
        return self._concatenate(parameters, genes)

    def encode(self, weights: Tensor) -> Tensor:
        parameters = self.layout.unpack(weights.double())
        if self.output_layer and self.output_layer.bias and self.rescaling:
            weight, bias, spread = (
                self.output_layer.weight,
                self.output_layer.bias,
                self.rescaling.spread,
            )
            parameters[weight] = parameters[weight] / spread[:, None]
            parameters[bias] = (parameters[bias] - self.rescaling.offset) / spread
        if whitening := self.whitening:
            for weight, bias_name in self.input_layers:
                rows = parameters[weight].movedim(weights.ndim, -1)
                if bias_name:
                    parameters[bias_name] = parameters[bias_name] + _compute_centre_response(
                        rows, whitening, parameters[bias_name]
                    )
                rows = whitening.unfold(rows.reshape(-1, rows.shape[-1])).view(rows.shape)
                parameters[weight] = rows.movedim(-1, weights.ndim)
        return self._concatenate(parameters, weights).float()

    def state(self) -> dict[str, Array]:
        transforms: list[Any] = [each for each in (self.whitening, self.rescaling) if each]
        return {f.name: getattr(each, f.name).numpy() for each in transforms for f in fields(each)}

    @staticmethod
    def _concatenate(parameters: dict[str, Tensor], like: Tensor) -> Tensor:
        return torch.cat(
            [parameter.reshape(*like.shape[:-1], -1) for parameter in parameters.values()], dim=-1
        )


def compute_column_relevance(weights: Tensor) -> Tensor:
    """Return how much a layer relies on each whitened column, as a factor around one.

    Relevant columns get more noise and less weight decay. When only a few of many columns are
    informative, they are then fitted before the others overfit.
    """
    squares = weights.square().sum(dim=-2, keepdim=True) + 1e-30
    return 1 - RELEVANCE_SHARE + RELEVANCE_SHARE * squares / squares.mean(dim=-1, keepdim=True)


def _compute_centre_response(rows: Tensor, whitening: Whitening, bias: Tensor) -> Tensor:
    """Return each unit's response to the centre, summed in float64 since large terms cancel."""
    precise_rows = rows if rows.is_mps else rows.double()
    return (
        (precise_rows * whitening.centre.to(precise_rows))
        .reshape(*bias.shape, -1)
        .sum(dim=-1)
        .to(bias)
    )
