"""Find the layers into which input whitening and target rescaling can be folded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.data.dataset import Split
from deap_nets.forward.network import Network
from deap_nets.forward.probing import has_embedding, outputs_match
from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.conditioning import AffineLayer, ConditionedCodec, Rescaling
from deap_nets.genomes.individual import Array
from deap_nets.genomes.whitening import Whitening, fit_whitening

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TensorFunction = Callable[[Tensor], Tensor]


class WhiteningLayer(nn.Module):
    """Reshapes each row to `shape`, whitens it along `axis`, and restores its shape."""

    def __init__(self, whitening: Whitening, shape: tuple[int, ...], axis: int) -> None:
        super().__init__()
        self.whitening, self.shape, self.axis = whitening, shape, axis

    def forward(self, x: Tensor) -> Tensor:
        features_last = x.reshape(-1, *self.shape).movedim(self.axis, -1)
        whitened = self.whitening.apply(features_last.reshape(-1, features_last.shape[-1]))
        return whitened.view(features_last.shape).movedim(-1, self.axis).reshape(x.shape)


class BoundaryLayers:
    """The layers that read the outputs of a model's stem, and the one that gives its outputs.

    A layer is accepted only if folding a test transform into it gives the same outputs as applying
    that transform.

    Args:
        network: The model.
        plain_codec: The codec without conditioning.
        sample: A few input rows.

    Attributes:
        input_layers: The layers that can absorb a whitening.
        output_layer: The layer that can absorb a rescaling, if there is one.
        input_shape: The shape of a row as the input layers read it.
        feature_axis: The axis that their weights multiply, counting the rows as axis 0.
        can_centre: Whether they can absorb a shift of their inputs.
    """

    def __init__(self, network: Network, plain_codec: Codec, sample: Tensor) -> None:
        self.network, self.plain_codec = network, plain_codec
        self.input_layers: list[AffineLayer] = []
        self.output_layer: AffineLayer | None = None
        self.input_shape: tuple[int, ...] = ()
        self.feature_axis, self.can_centre = -1, True
        with torch.no_grad(), network.use_exact_kernels():
            # Real rows may be all zeros, or so large that rounding hides a mismatch.
            noise = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0)).to(sample)
            # Only real rows are valid indices, and on a GPU an invalid index is fatal.
            has_indices = not sample.is_floating_point() or has_embedding(network.module)
            for x in [sample] if has_indices else [noise, sample]:
                with suppress(Exception):  # user code may reject these rows with any exception
                    self._find_layers(x)
                    self._verify_layers(network.stem(x.clone()))
                    return
                self.input_layers, self.output_layer, self.can_centre = [], None, True

    def build_codec(
        self, train: Split, is_warm_start: bool, saved: Mapping[str, Array] | None
    ) -> ConditionedCodec:
        """Return the conditioned codec.

        Args:
            train: The stem's outputs for the training rows, and their targets.
            is_warm_start: Whether existing weights must be encoded without loss.
            saved: The codec's `state()` in a checkpoint, which replaces fitting.
        """
        whitening = _load_transform(Whitening, saved) if self.input_layers else None
        if self.input_layers and whitening is None:
            x = train.x.reshape(-1, *self.input_shape).movedim(self.feature_axis, -1).flatten(0, -2)
            whitening = fit_whitening(
                x.cpu(),
                train.y.cpu(),
                centre=self.can_centre,
                # Outliers have their full weight in a regression, so they must set the scale.
                clip=not train.y.is_floating_point(),
                keep_null_space=is_warm_start,
            )
        rescaling = _load_transform(Rescaling, saved) if self.output_layer else None
        if self.output_layer and rescaling is None and train.y.is_floating_point():
            mean, std = compute_target_moments(train.y)
            if len(mean) == self.network.layout.shapes[self.output_layer.weight][0]:
                rescaling = Rescaling(mean, std)
        return ConditionedCodec(
            self.plain_codec, self.input_layers, whitening, self.output_layer, rescaling
        )

    def _find_layers(self, x: Tensor) -> None:
        module, evolving_names = self.network.module, self.network.layout.shapes
        inputs = self.network.stem(x.clone())

        def record_call(name: str, layer: Any, arguments: tuple[Any, ...], _output: Any) -> None:
            suffix = "_ih_l0" if isinstance(layer, nn.RNNBase) else ""
            weight, bias = (f"{name}.{kind}{suffix}".lstrip(".") for kind in ("weight", "bias"))
            layer_inputs = arguments[0] if arguments else None
            if weight not in evolving_names or not isinstance(layer_inputs, Tensor):
                return
            affine = AffineLayer(weight, bias if bias in evolving_names else None)
            self.output_layer = affine if isinstance(layer, nn.Linear) and affine.bias else None
            if affine in self.input_layers or not inputs.is_floating_point():
                return
            if layer_inputs.flatten().equal(inputs.flatten()):
                is_convolution = isinstance(layer, _CONVOLUTIONS)
                self.input_shape = tuple(layer_inputs.shape[1:])
                self.feature_axis = 1 if is_convolution else -1
                # After a shift, zero padding would represent a different input value.
                is_padded = is_convolution and layer.padding != "valid" and any(layer.padding)
                self.can_centre &= bool(affine.bias) and not is_padded
                self.input_layers.append(affine)

        hooks = [
            layer.register_forward_hook(lambda *call, name=name: record_call(name, *call))
            for name, layer in module.named_modules()
            if isinstance(layer, (nn.Linear, nn.RNNBase, *_CONVOLUTIONS))
        ]
        try:
            module(x.clone())
        finally:
            for hook in hooks:
                hook.remove()

    def _verify_layers(self, x: Tensor) -> None:
        network, genes = self.network, self.network.sample_trial_genomes(2)

        def compute_outputs(genes: Tensor, x: Tensor) -> Tensor:
            return network.bind(network.layout.unpack(genes))(x.clone())

        def is_equivalent(codec: Codec, before: TensorFunction, after: TensorFunction) -> bool:
            try:
                expected = after(compute_outputs(genes, before(x)))
                return outputs_match(compute_outputs(codec.decode(genes), x), expected)
            except RuntimeError, IndexError:  # the inputs are also reshaped, or used as indices
                return False

        if self.input_layers:
            ramp = torch.linspace(0.5, 1.5, self.input_shape[0 if self.feature_axis == 1 else -1])
            whitening = Whitening(ramp * self.can_centre, ramp, ramp[None] / 8, ramp[:1], ramp[-1])
            codec = ConditionedCodec(self.plain_codec, self.input_layers, whitening, None, None)
            layer = WhiteningLayer(whitening, self.input_shape, self.feature_axis)
            if not is_equivalent(codec, layer, nn.Identity()):
                self.input_layers = []
        if self.output_layer:
            ramp = torch.linspace(2, 3, network.layout.shapes[self.output_layer.weight][0])
            rescaling = Rescaling(ramp, ramp)
            codec = ConditionedCodec(self.plain_codec, [], None, self.output_layer, rescaling)
            if not is_equivalent(codec, nn.Identity(), rescaling.apply):
                self.output_layer = None


def compute_target_moments(y: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's mean and standard deviation.

    For a constant target, the absolute mean replaces the deviation, or 1 if the mean is zero.
    """
    std, mean = torch.std_mean(y.cpu().double().reshape(len(y), -1), dim=0, correction=0)
    return mean.float(), torch.where(std > 0, std, mean.abs() + (mean == 0)).float()


def _load_transform[Transform: (Whitening, Rescaling)](
    transform_type: type[Transform], saved: Mapping[str, Array] | None
) -> Transform | None:
    names = [field.name for field in fields(transform_type)]
    if saved is None or names[0] not in saved:
        return None
    return transform_type(*(torch.tensor(saved[name]) for name in names))
