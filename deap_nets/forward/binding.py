"""A module with the weights of a block of candidates, and the state that its calls leave."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from deap_nets.errors import InputError
from deap_nets.forward.calling import Arguments, Method
from deap_nets.forward.candidate_weights import (
    Parameters,
    convert_parameters,
    count_candidates,
    densify_weight,
)
from deap_nets.forward.copying import copy_module
from deap_nets.forward.dense_chain import bind_dense_chain
from deap_nets.forward.interception import UnsupportedCallError, WeightInterceptor
from deap_nets.forward.module_state import Replica, Snapshot, get_state_shapes, list_state
from deap_nets.forward.path_selection import CallPlan, PathSelector
from deap_nets.forward.trees import iterate_leaves, list_tensors, map_tensors
from deap_nets.forward.vectorization import VectorizedModule


class Engine(Protocol):
    """What all bindings of a `PopulationModule` share."""

    module: nn.Module
    vectorized: VectorizedModule
    initial_shapes: dict[str, Any]
    allows_host_reads: bool
    plans: dict[Any, CallPlan]


class BoundModule:
    """Stands in for a module or submodule, with the weights of a block of candidates.

    The first dimension of the inputs is split evenly among the candidates, in order. Outputs are
    joined in the same order; one without a row axis gets a leading candidate axis, as does an
    evolving parameter that is read as an attribute.
    """

    __slots__ = ("_binding", "_name")

    def __init__(self, binding: Binding, name: str) -> None:
        object.__setattr__(self, "_binding", binding)
        object.__setattr__(self, "_name", name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(x := args[0]) is Tensor:
            chain = self._binding.chains.get((self._name, x.shape, x.dtype))
            if chain is not None:
                return chain(x)
        return self._binding.call_method(Method(self._name, "__call__"), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:  # not set yet, as during copying
            raise AttributeError(name)
        return self._binding.get_attribute(self._name, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._binding.set_attribute(self._name, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._binding.wrap_value(self._get_module()[key])

    def __iter__(self) -> Iterator[Any]:
        return map(self._binding.wrap_value, self._get_module())

    def __len__(self) -> int:
        return len(self._get_module())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{self._binding.candidate_count} candidates of {self._get_module()!r}"

    def _get_module(self) -> Any:
        return self._binding.module.get_submodule(self._name)


class Binding:
    """The weights and state that a `BoundModule` shares with its submodules."""

    def __init__(self, engine: Engine, parameters: Parameters) -> None:
        self.engine, self.weights = engine, convert_parameters(engine.module, parameters)
        self.candidate_count = count_candidates(parameters)
        # Replaced by a copy before anything writes to it.
        self.module, self.vectorized = engine.module, engine.vectorized
        # Bound chains by submodule name, input shape and data type.
        self.chains: dict[Any, Callable[[Tensor], Tensor]] = {}
        # Once the loop has run, each candidate's state is in its replica.
        self.replicas: list[Replica] = []
        # The assignments and calls without tensors that changed the module, such as `train()`.
        self.updates: frozenset[Any] = frozenset()
        # Whether a call has stored tensors in the module, which may cover all candidates' rows.
        self.has_row_state = False

    def get_attribute(self, submodule: str, name: str) -> Any:
        with self._refuse_weights(name):  # a property may compute with them
            value = getattr(self.module.get_submodule(submodule), name)
        if callable(value) and not isinstance(value, nn.Module | type):
            return partial(self.call_method, Method(submodule, name))
        if isinstance(value, nn.Module | nn.Parameter):
            return self.wrap_value(value)
        if self.replicas and self.has_row_state:
            values = [getattr(each.module.get_submodule(submodule), name) for each in self.replicas]
            if list_tensors(values) or len(set(map(repr, values))) > 1:
                raise InputError(
                    f"The model runs one candidate at a time, so each has its own {name!r}. "
                    "Read or change it in a method that takes a tensor with a row per candidate."
                )
            return values[0]
        if self.module is self.engine.module and (isinstance(value, list) or list_tensors(value)):
            # The caller may write to it in place.
            self._copy_module_once()
            return self.get_attribute(submodule, name)
        return value

    def set_attribute(self, submodule: str, name: str, value: Any) -> None:
        self._copy_module_once()
        self.updates |= {(submodule, name, self._describe_arguments(value, 0))}
        self.has_row_state |= bool(list_tensors(value))
        setattr(self.module.get_submodule(submodule), name, value)
        for replica in self.replicas:
            replica.prepare_shared_update()
            setattr(replica.module.get_submodule(submodule), name, map_tensors(Tensor.clone, value))

    def wrap_value(self, value: Any, root: nn.Module | None = None) -> Any:
        """Replace a submodule or parameter of `root` by its counterpart for all candidates."""
        if isinstance(value, Iterator):
            return (self.wrap_value(item, root) for item in value)
        if type(value) is tuple:
            return tuple(self.wrap_value(item, root) for item in value)
        if not isinstance(value, nn.Module):
            return densify_weight(self.weights[id(value)]) if id(value) in self.weights else value
        for name, part in (self.module if root is None else root).named_modules():
            if part is value:
                return BoundModule(self, name)
        raise InputError(f"This {type(value).__name__} is not a submodule of the model.")

    def call_method(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        arguments, engine = (args, kwargs), self.engine
        tensors = list_tensors(arguments)
        if not tensors:
            return self._call_without_rows(method, arguments)
        first_axis = self._find_first_axis(method, arguments, tensors[0])
        row_count = tensors[0].shape[first_axis]
        description = self._describe_arguments(arguments, row_count)
        is_original = self.module is engine.module
        call_key = method, self.candidate_count, self.updates, description
        key = call_key, is_original, self.has_row_state
        if (plan := engine.plans.get(key)) is None:
            selector = PathSelector(
                *(self.module, method, self.weights, arguments, engine.initial_shapes),
                *(first_axis, engine.allows_host_reads, is_original, self.has_row_state),
            )
            plan = engine.plans[key] = selector.select_plan()
        if plan.modifies_state and not self.has_row_state:
            self._copy_module_once()
            self.has_row_state = True
            engine.plans.setdefault((call_key, False, True), plan)
        if plan.path != "loop" and not self.replicas:
            try:
                return self._call_at_once(plan, method, arguments, row_count)
            except UnsupportedCallError, RuntimeError:  # a branch that the first call did not take
                if plan.modifies_state or plan.writes_to_tensors:
                    raise
        return self._call_in_loop(plan, method, arguments)

    def _call_at_once(
        self, plan: CallPlan, method: Method, arguments: Arguments, row_count: int
    ) -> Any:
        if plan.chain:
            (x,), _ = arguments
            chain = bind_dense_chain(plan.chain, self.weights, row_count)
            self.chains[method.submodule, x.shape, x.dtype] = chain
            return chain(x)
        if plan.path == "vmap":
            return method.call_vectorized(self.vectorized, self.weights, arguments, plan.axes)
        interceptor = WeightInterceptor(self.weights, row_count, self.engine.allows_host_reads)
        return method.call_intercepted(self.module, arguments, interceptor)

    def _call_in_loop(self, plan: CallPlan, method: Method, arguments: Arguments) -> Any:
        if plan.modifies_containers:
            raise InputError(
                "The model runs one candidate at a time, so it cannot modify a list, dict or "
                "object that it is given. Make it return the new values instead."
            )
        count, shapes = self.candidate_count, self.engine.initial_shapes
        replicas = self.replicas or [Replica(self.module, shapes, i, count) for i in range(count)]
        outputs = method.call_replicas(replicas, self.weights, arguments, plan.axes)
        self.replicas = replicas
        self.chains.clear()
        return outputs

    def _call_without_rows(self, method: Method, arguments: Arguments) -> Any:
        """Call a method such as `eval()` or `reset(row_count)`, which must not read weights."""
        is_original = self.module is self.engine.module
        module = copy_module(self.module, share_parameters=True) if is_original else self.module
        snapshot = Snapshot(list_state(module))
        with self._refuse_weights(f"{method.name}()") as interceptor:
            outputs = method.call(module, arguments)
            for replica in self.replicas:
                replica.prepare_shared_update()
                method.call(replica.module, arguments)
        if snapshot.is_modified(list_state(module)):
            self.updates |= {(method, self._describe_arguments(arguments, 0))}
            self.has_row_state |= get_state_shapes(module) != self.engine.initial_shapes
            self._replace_module(module)
        outputs = self.wrap_value(outputs, module)
        interceptor.check_outputs(outputs)
        return outputs

    @contextmanager
    def _refuse_weights(self, name: str) -> Iterator[WeightInterceptor]:
        """Raise an `InputError` that names `name` if the block computes with an evolving weight."""
        try:
            with WeightInterceptor(self.weights, 0, allows_host_reads=True) as interceptor:
                yield interceptor
        except UnsupportedCallError as error:
            raise InputError(
                f"{name} uses weights that differ by candidate. Only a method can do so that takes "
                f"a tensor whose first dimension is a multiple of {self.candidate_count}."
            ) from error

    def _copy_module_once(self) -> None:
        if self.module is self.engine.module:
            self._replace_module(copy_module(self.module, share_parameters=True))

    def _replace_module(self, module: nn.Module) -> None:
        self.module, self.vectorized = module, VectorizedModule(module)
        self.chains.clear()

    def _find_first_axis(self, method: Method, arguments: Arguments, first: Tensor) -> int:
        """Return the row axis of the first tensor argument, and check its size."""
        if any(
            isinstance(each, PackedSequence) for each in (*arguments[0], *arguments[1].values())
        ):
            raise InputError("Pass padded sequences and their lengths, and pack them in forward().")
        layer = vars(self.module.get_submodule(method.submodule))
        axis = int(layer.get("batch_first") is False and first.ndim == 3)
        if not first.ndim or not first.shape[axis] or first.shape[axis] % self.candidate_count:
            raise InputError(
                f"Dimension {axis} of the model's first input is split evenly among "
                f"{self.candidate_count} candidates, so it must be a multiple of "
                f"{self.candidate_count}; got shape {tuple(first.shape)}."
            )
        return axis

    def _describe_arguments(self, arguments: Any, row_count: int) -> tuple[Any, ...]:
        """Return what may change a call's plan: flags, types and sizes that look like row axes."""
        count = self.candidate_count

        def describe_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if isinstance(leaf, bool | str) else type(leaf)
            sizes = [(size == 1, size == row_count) for size in leaf.shape]
            return leaf.dtype, leaf.ndim > 0 and leaf.shape[0] % count == 0, *sizes

        keywords = arguments[1] if row_count else ()
        return row_count == count, *keywords, *map(describe_leaf, iterate_leaves(arguments))
