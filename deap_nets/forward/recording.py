"""Split any module into a frozen body and a head that is a chain, by recording one call."""

from collections.abc import Callable, Container
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deap_nets.errors import InputError
from deap_nets.forward.tracing import LAYER_FACTORIES, Chain, has_hooks

# Calls that read a tensor's shape or type, and none of its values.
_METADATA_NAMES = ("__get__", "size", "dim", "__len__")


class FrozenBody(nn.Module):
    """Runs a model up to its first call of `layer`, and returns that layer's input."""

    def __init__(self, model: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        # A tuple is not registered as submodules, which keeps evolving parameters out of the body.
        self._references = model, layer

    def forward(self, x: Tensor) -> Tensor:
        model, layer = self._references
        with layer.register_forward_pre_hook(_raise_layer_input):
            try:
                model(x)
            except _LayerReached as reached:
                return reached.args[0]
        raise InputError(
            "The model selects its layers by its inputs, so the head cannot evolve alone. "
            "Make its forward call the same layers each time."
        )


class _LayerReached(BaseException):
    """Carries a layer's input out of the model, past any `except Exception` in its code."""


def _raise_layer_input(_layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    raise _LayerReached(inputs[0])


def record_chain(module: nn.Module, evolving: Container[int], sample: Tensor) -> Chain | None:
    """Return a `FrozenBody` and the layers after it, or None if its head does anything else.

    `evolving` holds the `id` of each evolving parameter.
    """
    recorder = _Recorder(evolving)
    with ExitStack() as hooks:
        for layer in module.modules():
            is_stock = type(layer).__module__.startswith("torch.nn") and not list(layer.children())
            if is_stock and layer is not module and not has_hooks(layer):
                hooks.enter_context(layer.register_forward_pre_hook(recorder.enter))
                hooks.enter_context(layer.register_forward_hook(recorder.leave))
        try:
            with recorder:
                outputs = module(sample.clone())
        except Exception:  # it is no chain, or the user's code cannot be recorded
            return None
    is_whole = recorder.chain and outputs is recorder.values[-1]
    return [FrozenBody(module, recorder.chain[0]), *recorder.chain] if is_whole else None


class _Recorder(TorchFunctionMode):
    """Follows the output of the first evolving layer, and raises where it leaves a chain."""

    def __init__(self, evolving: Container[int]) -> None:
        super().__init__()
        self.evolving, self.is_in_layer = evolving, False
        self.chain: Chain = []
        self.values: list[Tensor] = []

    def enter(self, _layer: nn.Module, _inputs: Any) -> None:
        self.is_in_layer = True

    def leave(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self.is_in_layer = False
        if not self.chain and any(id(each) in self.evolving for each in layer.parameters()):
            self.chain, self.values = [layer], [output]
        elif self._reads_head(inputs):
            self._extend(layer, inputs[0], output)

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        output = func(*args, **kwargs)
        is_lookup = name in _METADATA_NAMES and not isinstance(output, Tensor)
        if not (self.is_in_layer or is_lookup) and self._reads_head([args, *kwargs.values()]):
            if name in ("view", "reshape") and output.shape[:-1] == args[0].shape[:1]:
                layer: nn.Module = nn.Flatten()
            elif name == "dropout" and not kwargs["training"]:
                layer = nn.Identity()
            else:
                layer = (LAYER_FACTORIES.get(func) or LAYER_FACTORIES[name])(*args[1:], **kwargs)
            self._extend(layer, args[0], output)
        return output

    def _reads_head(self, argument: Any) -> bool:
        if isinstance(argument, list | tuple):
            return any(map(self._reads_head, argument))
        return any(argument is value for value in self.values)

    def _extend(self, layer: nn.Module, argument: Any, output: Tensor) -> None:
        if argument is not self.values[-1]:
            raise NotImplementedError
        self.chain.append(layer)
        self.values.append(output)
