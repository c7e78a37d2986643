"""Read a module's `forward` as a chain of layers, where it provably is one."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.modules import module as torch_module

from deap_nets.forward.adapting import is_adapted
from deap_nets.forward.copying import copy_module
from deap_nets.forward.layers import Heaviside, Reshape, Residual

Chain = list[nn.Module]

# Calls that a layer performs too, with the same arguments after the input.
LAYER_FACTORIES: dict[Any, Callable[..., nn.Module]] = {
    **dict.fromkeys((F.relu, torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys((F.tanh, torch.tanh, "tanh"), nn.Tanh),
    **dict.fromkeys((F.sigmoid, torch.sigmoid, "sigmoid"), nn.Sigmoid),
    **dict.fromkeys(
        (torch.flatten, "flatten"), lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)
    ),
    **dict.fromkeys((F.softmax, torch.softmax, "softmax"), lambda dim, **_: nn.Softmax(dim)),
    **dict.fromkeys((F.log_softmax, "log_softmax"), lambda dim, **_: nn.LogSoftmax(dim)),
    F.gelu: nn.GELU,
    F.elu: nn.ELU,
    F.silu: nn.SiLU,
    F.leaky_relu: nn.LeakyReLU,
    F.max_pool2d: nn.MaxPool2d,
    F.avg_pool2d: nn.AvgPool2d,
    F.adaptive_avg_pool2d: nn.AdaptiveAvgPool2d,
    "contiguous": nn.Identity,
}


def _is_leaf(module: nn.Module) -> bool:
    """Tell whether a module is one layer of a chain: a stock layer, or a frozen part."""
    parameters = list(module.parameters())
    is_frozen = bool(parameters) and not any(each.requires_grad for each in parameters)
    is_stock = type(module).__module__.startswith("torch.nn") and type(module) is not nn.Sequential
    return is_frozen or is_stock or type(module) in (Heaviside, Reshape)


def _trace(module: nn.Module) -> fx.Graph:
    """Record the calls of `forward`. `fx.symbolic_trace` would patch every thread's modules."""
    tracer = fx.proxy.GraphAppendingTracer(fx.Graph())

    def record(name: str, *arguments: Any, **keywords: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, arguments, keywords)

    # The user's code may leave a proxy on the module, so it runs on a copy.
    scratch = copy_module(module, share_parameters=True)
    for name, part in scratch.named_modules():
        if _is_leaf(part):
            part.forward = partial(record, name)
    # Code that reads a parameter outside its layer must fail, or its value would become a constant.
    for part in scratch.modules():
        names = [name for name, value in part._parameters.items() if value is not None]
        part._parameters.update(dict.fromkeys(names, Ellipsis))  # type: ignore[arg-type]
    tracer.graph.output(scratch(tracer.create_proxy("placeholder", "x", (), {})).node)
    return tracer.graph


def trace_chain(module: nn.Module) -> Chain | None:
    """Return the layers that `forward` applies in turn.

    A skip connection becomes one `Residual` layer. None means that it branches in another way,
    depends on values, has hooks or does something else.
    """
    if has_hooks(module):
        return None
    if _is_leaf(module):
        return [module]
    try:
        placeholder, *nodes, output = _trace(module).nodes
        # sources[n] is the node that feeds chain[n], and the last one is the chain's output.
        chain: Chain = []
        sources: list[Any] = [placeholder]
        for node in nodes:
            if _reads_size(node):
                continue
            if node.target is operator.add and sources[-1] in node.args:
                start = min(map(sources.index, node.args))
                chain[start:], sources[start + 1 :] = [Residual(*chain[start:])], [node]
            elif node.args[0] is sources[-1]:
                chain.append(_build_layer(module, node))
                sources.append(node)
            else:
                return None
    except Exception:  # the user's code may fail on a proxy in any way
        return None
    return chain if output.args[0] is sources[-1] else None


def _build_layer(module: nn.Module, node: fx.Node) -> nn.Module:
    arguments: Any = node.args[1:]
    if node.target in ("view", "reshape", torch.reshape):
        rows, *shape = arguments[0] if len(arguments) == 1 else arguments
        if (rows == -1 or _reads_size(rows)) and all(type(size) is int for size in shape):
            return Reshape(tuple(shape))
    if len(node.all_input_nodes) > 1:
        raise NotImplementedError
    if node.op == "call_module" and not arguments and not node.kwargs:
        return module.get_submodule(str(node.target))
    if node.target is F.dropout and not node.kwargs["training"]:
        return nn.Identity()
    return LAYER_FACTORIES[node.target](*arguments, **node.kwargs)


def _reads_size(node: Any) -> bool:
    """Recognise `x.size(0)`, `x.shape` and `x.shape[0]`."""
    if not isinstance(node, fx.Node) or not node.args:
        return False
    if node.target is getattr:
        return bool(node.args[1] == "shape")
    is_lookup = node.target == "size" or _reads_size(node.args[0])
    return is_lookup and node.args[1:] == (0,) and node.target in ("size", operator.getitem)


def has_hooks(module: nn.Module) -> bool:
    """Tell whether a hook or a replaced `forward` affects the module or a submodule."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(
        part._forward_hooks
        or part._forward_pre_hooks
        or "forward" in vars(part)
        or is_adapted(part)
        for part in module.modules()
    )
