"""How genes represent a model's weights: drawing them, keeping them valid, and decoding them."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deap_nets.config import Config
from deap_nets.errors import InputError
from deap_nets.genomes import kernels
from deap_nets.genomes.bit_encoding import BitEncoding
from deap_nets.genomes.bounds import validate_bounds
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.layout import Layout, get_owner
from deap_nets.genomes.norms import Norms
from deap_nets.system.devices import seed_torch_temporarily


class Codec:
    """Genes that are the weights themselves, within `bounds` if there are any."""

    # The weight matrices whose inputs are whitened, so that their columns' sizes are comparable.
    whitened_weight_names: tuple[str, ...] = ()
    # Whether refinement leaves a weight of zero unchanged.
    keeps_zeros = False

    def __init__(self, layout: Layout, module: nn.Module, config: Config) -> None:
        self.layout, self.module, self.init = layout, module, config.init or "fresh"
        self.bounds = _expand_bounds(layout, config.bounds)
        padding_rows = _read_padding_rows(layout, module)
        self.has_fixed_genes = bool(padding_rows)
        # Makes a genome, or a matrix of genomes, valid. None where every genome is valid.
        self.repair: Callable[[Array], Array] | None = None
        if self.bounds or padding_rows:
            self.repair = partial(_repair_genes, self.bounds, padding_rows)

    @cached_property
    def norms(self) -> Norms:
        """The sum of squared weights as a function of the genes."""
        return Norms(self)

    def decode(self, genes: Tensor) -> Tensor:
        """Return the weights of a genome, or of a matrix of genomes."""
        return genes

    def encode(self, weights: Tensor) -> Tensor:
        """Invert `decode`."""
        return weights

    def to_weights(self, genes: Genes) -> Genes:
        """Return `decode` of an array."""
        return self.decode(torch.from_numpy(genes)).numpy()

    def to_genes(self, weights: Genes) -> Genes:
        """Return `encode` of an array."""
        return self.encode(torch.from_numpy(weights)).numpy()

    def repair_genes(self, genes: Array) -> Array:
        """Return the nearest valid genes."""
        return self.repair(genes) if self.repair else genes

    def get_initial_genomes(self) -> Genes:
        """Return a row for each genome that `init` gives. There are none for a random start."""
        if self.init in ("fresh", "uniform"):
            return np.empty((0, self.layout.size), np.float32)
        if self.init == "model":
            weights = self.layout.read(self.module).numpy()[None]
        elif set(map(len, self.init)) == {self.layout.size}:
            weights = np.array(self.init, np.float32)
        else:
            raise InputError(f"Each genome in init needs the model's {self.layout.size:,} genes.")
        if self.bounds and ((weights < self.bounds[0]) | (weights > self.bounds[1])).any():
            raise InputError(
                f"The starting weights run from {weights.min():.3g} to {weights.max():.3g}, "
                "outside the bounds. Widen the bounds, or pass init='fresh' to draw new weights."
            )
        return self.repair_genes(self.to_genes(weights))

    def sample(self, count: int, seed: int) -> Genes:
        """Draw genomes as the model's layers initialise themselves, or within the bounds."""
        if self.init != "uniform":
            with seed_torch_temporarily(seed):
                return self.repair_genes(self.layout.draw(self.module, count).numpy())
        if not self.bounds or not np.isfinite(self.bounds).all():
            raise InputError("init 'uniform' draws within the bounds, so it needs finite ones.")
        low, up = self.bounds
        draws = np.random.default_rng(seed).random((count, self.layout.size), np.float32)
        return self.repair_genes(low + (up - low) * draws)

    def state(self) -> dict[str, Array]:
        """Return what a checkpoint must hold to build this codec again."""
        return {}

    def restore(self, saved: Mapping[str, Array]) -> None:
        """Continue from a `state()`."""


class BitCodec(Codec):
    """Weights on the grid that a binary or Gray code can represent."""

    def __init__(self, layout: Layout, module: nn.Module, config: Config) -> None:
        super().__init__(layout, module, config)
        name = config.encoding
        if not self.bounds or np.ndim(self.bounds[0]):
            raise InputError(f"The {name} encoding needs bounds of two numbers, such as (-1, 1).")
        (low, up), bits = self.bounds, config.bits or BitEncoding.bits
        self.encoding = BitEncoding(low=low, up=up, bits=bits, gray=name == "gray")
        self.repair = self.encoding.snap


class MaskCodec(Codec):
    """The weights of a `trained` model, each of which is either kept or set to zero."""

    keeps_zeros = True

    def __init__(self, layout: Layout, module: nn.Module, config: Config) -> None:
        super().__init__(layout, module, config.override(init=config.init or "model"))
        if self.init in ("fresh", "uniform"):
            raise InputError("The mask encoding prunes a trained model, so init must be 'model'.")
        if self.bounds or config.conditioning:
            raise InputError("The mask encoding rules out bounds and conditioning.")
        self.trained = layout.read(module).numpy()

    def state(self) -> dict[str, Array]:
        return {"trained": self.trained}  # the model in a run directory is already pruned

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.trained = np.array(saved.get("trained", self.trained))


def choose_codec(layout: Layout, module: nn.Module, config: Config) -> Codec:
    """Return the codec that `config.encoding` names."""
    codec_class = {"real": Codec, "mask": MaskCodec}.get(config.encoding, BitCodec)
    return codec_class(layout, module, config)


def _expand_bounds(layout: Layout, bounds: Any) -> tuple[Any, Any] | None:
    """Return bounds as two floats or two arrays. A dict bounds only the parameters it names."""
    if isinstance(bounds, Mapping):
        pairs = dict.fromkeys(layout.shapes, (-inf, inf))
        for pattern, pair in bounds.items():
            pairs |= {name: tuple(pair) for name in layout.match_names(pattern)}
        sides = zip(*pairs.values(), strict=True)
        bounds = [layout.expand_per_gene(side).numpy() for side in sides]
    return validate_bounds(bounds[0], bounds[1], range(layout.size)) if bounds else None


def _read_padding_rows(layout: Layout, module: nn.Module) -> list[tuple[slice, Genes]]:
    """Return the genes and the current values of each embedding's padding row, which is fixed."""
    rows = []
    for name, genes in layout.slices.items():
        layer = get_owner(module, name)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None:
            values = layer.weight[layer.padding_idx].float().numpy(force=True).copy()
            start = genes.start + layer.padding_idx * len(values)
            rows.append((slice(start, start + len(values)), values))
    return rows


def _repair_genes(bounds: Any, padding_rows: list[tuple[slice, Genes]], genes: Array) -> Array:
    """Clip genes and restore padding rows. Without bounds, valid genes are not copied."""
    if bounds and genes.ndim == 1:
        genes = kernels.clipped(np.ascontiguousarray(genes, np.float32), *bounds)
    elif bounds:
        genes = np.clip(genes, *bounds)
    if any((genes[..., row] != values).any() for row, values in padding_rows):
        genes = genes.copy()
        for row, values in padding_rows:
            genes[..., row] = values
    return genes
