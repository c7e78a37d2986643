"""Apply each layer of a chain to a whole population in one call, on rows that it shares.

Activations have one of three forms:

- shared, (rows, ...), below the first evolving layer, where they are equal for all candidates;
- dense, (candidates, features, rows), with the rows on the fast axis;
- images, (rows, candidates * channels, height, width), channels last in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deap_nets.forward.candidate_weights import Parameters
from deap_nets.forward.compiled_convolution import bind_pooled_convolution, can_fuse
from deap_nets.forward.layers import Heaviside, Reshape, Residual
from deap_nets.forward.pooling import get_pool_settings, max_pool
from deap_nets.forward.sharing import MeanProductCache
from deap_nets.forward.tracing import Chain
from deap_nets.genomes.noise import RankOne
from deap_nets.system.products import matmul_batched, matmul_transposed

Step = Callable[[Tensor], Tensor]

IDENTITY_LAYERS = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)
_MONOTONIC_LAYERS = (nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, Heaviside)
ELEMENTWISE_LAYERS = (
    *(*_MONOTONIC_LAYERS, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
_POOLS_1D = (nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d)


@dataclass
class Stage:
    """A layer in the chain. `shape` is that of one row of its input."""

    layer: Any
    shape: tuple[int, ...]
    # The genome's name for each of the layer's evolving parameters.
    evolving: dict[str, str]
    is_first: bool
    # The stages of a residual branch.
    branch: list[Stage] | None = None
    # The pooling after a convolution, if one compiled call can apply both.
    pooling: Stage | None = None
    mean_products: MeanProductCache = field(default_factory=MeanProductCache)

    def bind(self, parameters: Parameters, count: int) -> Step:
        """Arrange the weights of `count` candidates once, for any number of tiles of rows."""
        if self.branch is not None:
            inner = bind_stages(self.branch, parameters, count)
            may_write = not self.branch or type(self.branch[0].layer) not in (nn.Linear, nn.Conv2d)
            return lambda x: x + inner(x.clone() if may_write else x)
        weights = {
            own: parameters[self.evolving[own]]
            if own in self.evolving
            else frozen.detach().expand(count, *frozen.shape)
            for own, frozen in self.layer._parameters.items()
            if frozen is not None
        }
        bind: Callable[..., Step] = (
            _bind_pooled_convolution if self.pooling else _BINDERS[type(self.layer)]
        )
        return bind(self, count, **weights)

    @property
    def layers(self) -> list[nn.Module]:
        """The layers that the stage applies."""
        return [self.layer, self.pooling.layer] if self.pooling else [self.layer]


def bind_stages(stages: list[Stage], parameters: Parameters, count: int) -> Step:
    """Return the function that applies the stages in turn."""
    steps = [stage.bind(parameters, count) for stage in stages]

    def forward(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return forward


def plan_stages(
    chain: Chain, names: dict[int, str], sample: Tensor, is_shared: bool = True
) -> list[Stage] | None:
    """Return the stages for a chain that starts with an evolving layer, if all are supported.

    `names` maps the `id` of each evolving parameter to its name.
    """
    stages: list[Stage] = []
    for layer in chain:
        before, is_first = sample, is_shared and not stages
        shape, sample = tuple(before.shape[1:]), layer(before.clone())
        if type(layer) in IDENTITY_LAYERS or (
            type(layer) in (nn.Flatten, Reshape) and len(shape) == 1
        ):
            if sample.shape[1:] != shape:
                return None
            continue
        branch = None
        if type(layer) is Residual and not is_first:
            branch = plan_stages(list(layer), names, before, is_shared=False)
            if branch is None or nn.Sequential(*layer)(before.clone()).shape != before.shape:
                return None
        elif not _is_supported(layer, shape, sample.shape[1:], is_first):
            return None
        evolving = {own: names[id(p)] for own, p in layer.named_parameters() if id(p) in names}
        stages.append(Stage(layer, shape, evolving, is_first, branch))
        if (
            type(layer) is nn.MaxPool2d
            and stages[:-1]
            and type(stages[-2].layer) in _MONOTONIC_LAYERS
        ):
            # A monotonic function commutes with a maximum, and has fewer inputs after it.
            stages[-2:] = stages[-1], stages[-2]
    stages = _fuse_pooling(stages)
    return stages if sample.ndim == 2 or not is_shared else None


def _fuse_pooling(stages: list[Stage]) -> list[Stage]:
    fused: list[Stage] = []
    for stage in stages:
        if fused and not fused[-1].pooling and can_fuse(fused[-1].layer, stage.layer):
            fused[-1].pooling = stage
        else:
            fused.append(stage)
    return fused


def _is_supported(layer: Any, before: tuple[int, ...], after: torch.Size, is_first: bool) -> bool:
    kind = type(layer)
    if kind is nn.Linear:
        return len(before) == 1
    if kind in (nn.Conv1d, nn.Conv2d):
        fits = len(before) == layer.weight.ndim - 1 and layer.padding_mode == "zeros"
        return fits and (layer.groups == 1 or not is_first)
    if is_first or kind not in _BINDERS:
        return False
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d):
        return layer.running_mean is not None
    if kind in (nn.Softmax, nn.LogSoftmax):
        return len(before) == 1 and layer.dim in (1, -1)
    if kind in (nn.Flatten, Reshape):
        return len(after) == 1
    if kind in (*_POOLS, *_POOLS_1D):
        return len(before) == (3 if kind in _POOLS else 2)
    return kind is not nn.LayerNorm or len(before) == 1


def _bind_linear(
    stage: Stage, count: int, weight: Tensor | RankOne, bias: Tensor | None = None
) -> Step:
    if isinstance(weight, RankOne):
        return _bind_rank_one(stage, weight, bias)
    # Candidates share their input, so their first layers are one matrix product.
    matrix = weight.flatten(0, 1) if stage.is_first else weight
    column = None if bias is None else bias.unsqueeze(2)

    def step(x: Tensor) -> Tensor:
        out = (
            matmul_transposed(matrix, x).view(count, -1, len(x))
            if stage.is_first
            else matmul_batched(matrix, x)
        )
        return out if column is None else out + column if out.requires_grad else out.add_(column)

    return step


def _bind_rank_one(stage: Stage, weight: RankOne, bias: Tensor | None) -> Step:
    """The mean's product is shared, and each candidate adds `left * (right @ x)` to it."""
    mean, left, right, right_indices = weight
    factor = right if stage.is_first else right[right_indices][:, None]

    def step(x: Tensor) -> Tensor:
        if stage.is_first:
            shared, projections = stage.mean_products(mean, x), matmul_transposed(factor, x)
            out = torch.addcmul(
                shared, left[:, :, None], projections.index_select(0, right_indices)[:, None]
            )
        else:
            out = matmul_batched(mean.expand(len(x), -1, -1), x)
            out.addcmul_(left[:, :, None], factor.bmm(x))
        return out if bias is None else out.add_(bias.unsqueeze(2))

    return step


def _bind_convolution(stage: Stage, count: int, weight: Tensor, bias: Tensor | None = None) -> Step:
    layer, is_2d = stage.layer, weight.ndim == 5
    filters = _to_channels_last(weight.flatten(0, 1)) if is_2d else weight.flatten(0, 1)
    offsets = None if bias is None else bias.flatten()
    groups = 1 if stage.is_first else count * layer.groups
    convolve = F.conv2d if is_2d else F.conv1d
    return lambda x: convolve(
        _to_channels_last(x) if is_2d and stage.is_first else x,
        *(filters, offsets, layer.stride, layer.padding, layer.dilation, groups),
    )


def _bind_pooled_convolution(
    stage: Stage, count: int, weight: Tensor, bias: Tensor | None = None
) -> Step:
    if torch.is_grad_enabled():
        convolve, pool = _bind_convolution(stage, count, weight, bias), stage.layers[1]
        return lambda x: pool(convolve(x))
    if stage.is_first:  # the candidates read the same channels, so they form one group
        weight, bias = weight.flatten(0, 1)[None], None if bias is None else bias.reshape(1, -1)
    return bind_pooled_convolution(stage.layer, stage.shape, weight, bias)


def _to_channels_last(images: Tensor) -> Tensor:
    """Unlike `contiguous(memory_format=...)`, this sets the strides of a single channel too."""
    rows, channels, height, width = images.shape
    flat = images.permute(0, 2, 3, 1).reshape(-1)
    return flat.view(rows, height, width, channels).permute(0, 3, 1, 2)


def _bind_batch_norm(
    stage: Stage, count: int, weight: Tensor | None = None, bias: Tensor | None = None
) -> Step:
    layer = stage.layer
    scale = (layer.running_var + layer.eps).rsqrt().expand(count, -1)
    scale = scale if weight is None else scale * weight
    shift = (0 if bias is None else bias) - layer.running_mean * scale
    shape = (count, -1, 1) if len(stage.shape) == 1 else (-1, *[1] * len(stage.shape[1:]))
    scale, shift = scale.reshape(shape), shift.reshape(shape)
    return lambda x: (x * scale).add_(shift)


def _bind_layer_norm(
    stage: Stage, _count: int, weight: Tensor | None = None, bias: Tensor | None = None
) -> Step:
    def step(x: Tensor) -> Tensor:
        x = x - x.mean(dim=1, keepdim=True)
        x = x * (x.square().mean(dim=1, keepdim=True) + stage.layer.eps).rsqrt()
        x = x if weight is None else x * weight.unsqueeze(2)
        return x if bias is None else x.add_(bias.unsqueeze(2))

    return step


def _bind_flatten(_stage: Stage, count: int) -> Step:
    return lambda x: x.reshape(len(x), count, -1).permute(1, 2, 0)


def _bind_max_pool(stage: Stage, _count: int) -> Step:
    layer = stage.layer
    settings = get_pool_settings(layer)
    return lambda x: max_pool(x, layer.kernel_size, layer.stride, **settings)


def _bind_relu(_stage: Stage, _count: int) -> Step:
    return lambda x: x.relu() if x.requires_grad else x.relu_()


def _bind_tanh(_stage: Stage, _count: int) -> Step:
    # torch's sigmoid is several times faster than its tanh.
    return lambda x: x.tanh() if x.requires_grad else x.mul_(2).sigmoid_().mul_(2).sub_(1)


def _bind_heaviside(_stage: Stage, _count: int) -> Step:
    return lambda x: (x.detach().clone() if x.requires_grad else x).gt_(0)


_BINDERS: dict[type, Callable[..., Step]] = {
    **dict.fromkeys((*ELEMENTWISE_LAYERS, *_POOLS, *_POOLS_1D), lambda stage, _: stage.layer),
    nn.Linear: _bind_linear,
    nn.Conv1d: _bind_convolution,
    nn.Conv2d: _bind_convolution,
    nn.BatchNorm1d: _bind_batch_norm,
    nn.BatchNorm2d: _bind_batch_norm,
    nn.LayerNorm: _bind_layer_norm,
    nn.MaxPool2d: _bind_max_pool,
    nn.Flatten: _bind_flatten,
    Reshape: _bind_flatten,
    nn.ReLU: _bind_relu,
    nn.Tanh: _bind_tanh,
    Heaviside: _bind_heaviside,
    nn.Softmax: lambda *_: nn.Softmax(1),
    nn.LogSoftmax: lambda *_: nn.LogSoftmax(1),
}
