"""Select the fastest execution path for a call by trying each on copies of its real arguments."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from deap_nets.forward.calling import Arguments, Method
from deap_nets.forward.candidate_weights import Factors, Weights, count_candidates
from deap_nets.forward.copying import copy_module
from deap_nets.forward.dense_chain import bind_dense_chain, trace_dense_chain
from deap_nets.forward.interception import WeightInterceptor
from deap_nets.forward.module_state import Replica, Snapshot, list_state, map_row_state
from deap_nets.forward.row_axes import (
    OutputAxis,
    RowAxes,
    find_output_axis,
    list_shapes,
    propose_input_axes,
    select_rows,
)
from deap_nets.forward.tracing import Chain
from deap_nets.forward.trees import iterate_leaves, list_tensors, map_tensors
from deap_nets.forward.vectorization import VectorizedModule

Path = Literal["chain", "vmap", "intercept", "loop"]
# The rounding error that is accepted, relative to an output's largest magnitude.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_DEFAULT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class CallPlan:
    """How to execute the calls of one method with one kind of arguments."""

    path: Path
    axes: RowAxes
    modifies_state: bool
    writes_to_tensors: bool
    modifies_containers: bool
    chain: Chain | None = None


@dataclass
class PathSelector:
    """Trial runs of one call. They change neither `module` nor `arguments`.

    Attributes:
        initial_shapes: The shapes of the module's state before any call.
        first_axis: The row axis of the first tensor in `arguments`.
        allows_host_reads: Whether the module is known to branch on values without mixing rows.
        is_original: Whether `module` is the one that all bindings share.
        has_row_state: Whether earlier calls have stored tensors in `module`.
    """

    module: nn.Module
    method: Method
    weights: Weights
    arguments: Arguments
    initial_shapes: dict[str, Any]
    first_axis: int
    allows_host_reads: bool
    is_original: bool
    has_row_state: bool

    def __post_init__(self) -> None:
        self.candidate_count = count_candidates(self.weights)
        self.row_count = list_tensors(self.arguments)[0].shape[self.first_axis]
        self._checked_indices = sorted({0, self.candidate_count - 1})
        self._side_effects = (False, False, False)

    def select_plan(self) -> CallPlan:
        """Return the first path that reproduces the module's outputs. The loop always does."""
        with self._fork_generators(), warnings.catch_warnings(action="ignore"):
            # Where `vmap` lacks a batching rule it loops, and warns at every call.
            warnings.filterwarnings("error", "There is a performance drop")
            with torch.inference_mode(False), torch.no_grad():
                return self._try_paths()

    def _try_paths(self) -> CallPlan:
        axes = self._find_axes()
        plan = CallPlan("loop", axes, *self._side_effects)
        is_pure = not (self.has_row_state or plan.modifies_state or plan.modifies_containers)
        if is_pure and self.is_original and not plan.writes_to_tensors:
            with suppress(Exception):  # the user's code may fail on a path in any way
                if chain := self._verify_chain(axes):
                    return replace(plan, path="chain", chain=chain)
        # Hugging Face models branch on their attention masks, which `vmap` cannot do.
        if is_pure and self.allows_host_reads and self._verify_interception(plan):
            return replace(plan, path="intercept")
        if is_pure and self._verify_vmap(axes):
            return replace(plan, path="vmap")
        if not (is_pure and self.allows_host_reads) and self._verify_interception(plan):
            return replace(plan, path="intercept")
        return plan

    @contextmanager
    def _fork_generators(self) -> Iterator[None]:
        """Seed torch's generators for the block, so that trial runs draw nothing from a run's."""
        devices = list({each.device.index for each in self.module.parameters() if each.is_cuda})
        with torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(0)
            for index in devices:
                torch.cuda.default_generators[index].manual_seed(0)
            yield

    def _copy_arguments(self) -> Arguments:
        return map_tensors(Tensor.clone, self.arguments)

    def _copy_module(self) -> nn.Module:
        return copy_module(self.module, share_parameters=True)

    def _create_replica(self, index: int) -> Replica:
        return Replica(self.module, self.initial_shapes, index, self.candidate_count)

    def _observe_call(self, module: nn.Module, arguments: Arguments) -> Any:
        """Call the method with the module's own weights, and record its side effects."""
        state, inputs = Snapshot(list_state(module)), Snapshot(arguments)
        outputs = self.method.call(module, arguments)
        self._side_effects = (
            state.is_modified(list_state(module)),
            inputs.is_modified(arguments),
            inputs.is_reassigned(arguments),
        )
        return outputs

    def _find_axes(self) -> RowAxes:
        """Return the axes under which one candidate's rows give a share of the whole output."""
        count, tensors = self.candidate_count, list_tensors(self.arguments)
        whole, runnable = None, []
        with suppress(Exception):  # the module may accept a single row only
            whole = self._observe_call(self._copy_module(), self._copy_arguments())
        for inputs in propose_input_axes(tensors, self.first_axis, count):
            axes, replica = RowAxes(count, inputs), self._create_replica(count - 1)
            replica.narrow_state(self.row_count)
            try:
                arguments = axes.select_inputs(self._copy_arguments(), count - 1)
                part = self._observe_call(replica.module, arguments)
            except Exception:  # the module rejects this assignment of axes
                continue
            shapes = list_shapes(part)
            if len(list_shapes(whole)) != len(shapes):
                return replace(axes, outputs=[OutputAxis(0, not shape) for shape in shapes])
            pairs = zip(list_shapes(whole), shapes, strict=True)
            axes = replace(axes, outputs=[find_output_axis(*pair, count) for pair in pairs])
            if _matches_share(whole, part, axes, count - 1):
                return axes
            runnable.append(axes)
        if runnable:  # the module mixes rows or draws random numbers
            return runnable[0]
        return RowAxes(count, next(propose_input_axes(tensors, self.first_axis, count)))

    def _matches_loop(self, outputs: Any, axes: RowAxes) -> bool:
        """Compare the floating-point outputs of two candidates with those of their own modules."""
        if not axes.outputs or not any(map(Tensor.is_floating_point, list_tensors(outputs))):
            return True

        def call_candidate(index: int) -> Any:
            replica = self._create_replica(index)
            return self.method.call_replica(replica, self.weights, self._copy_arguments(), axes)

        for index in self._checked_indices:
            expected = call_candidate(index)
            if not _matches_share(outputs, expected, axes, index):
                # Random outputs cannot be compared, since each path draws in its own order.
                repeated = list_tensors(call_candidate(index))
                return not all(map(_is_close, list_tensors(expected), repeated, strict=True))
        return True

    def _verify_chain(self, axes: RowAxes) -> Chain | None:
        (x, *others), kwargs = self.arguments
        if self.method.name != "__call__" or others or kwargs or x.ndim != 2:
            return None
        chain = trace_dense_chain(self.module.get_submodule(self.method.submodule))
        if chain is None:
            return None
        outputs = bind_dense_chain(chain, self.weights, self.row_count)(x.clone())
        return chain if self._matches_loop(outputs, axes) else None

    def _verify_vmap(self, axes: RowAxes) -> bool:
        with suppress(Exception):  # the user's code may fail under `vmap` in any way
            module, arguments = VectorizedModule(self._copy_module()), self._copy_arguments()
            outputs = self.method.call_vectorized(module, self.weights, arguments, axes)
            return self._matches_loop(outputs, axes)
        return False

    def _verify_interception(self, plan: CallPlan) -> bool:
        """Check that no candidate's rows change when the others' weights and inputs are replaced.

        Unlike a comparison with the loop, this also detects errors when the candidates are nearly
        equal, the inputs are constant, or the outputs are sampled tokens.
        """
        with suppress(Exception):  # the user's code may fail under interception in any way
            outputs, expected = self._run_intercepted(plan, None)
            for index in self._checked_indices:
                _, actual = self._run_intercepted(plan, index)
                pairs = zip(actual, expected, strict=True)
                if not all(self._is_isolated(*pair, index) for pair in pairs):
                    return False
            return self._matches_loop(outputs, plan.axes)
        return False

    def _run_intercepted(self, plan: CallPlan, index: int | None) -> tuple[Any, list[Tensor]]:
        """Return the first call's outputs, and all tensors that the calls return or store.

        With an `index`, the weights, inputs and state of all other candidates are perturbed.
        """
        module, weights, outputs = self._copy_module(), self.weights, []
        convert_input: Callable[[Tensor], Tensor] = Tensor.clone
        if index is not None:
            weights = self._perturb_weights(index)
            convert_input = self._build_input_perturbation(plan.axes, index)
            perturb = partial(self._perturb_others, index=index)
            map_row_state(perturb, module, self.initial_shapes, self.row_count)
        interceptor = WeightInterceptor(weights, self.row_count, self.allows_host_reads)
        # The second call reads the state that the first one stored.
        calls = [map_tensors(convert_input, self.arguments) for _ in range(1 + plan.modifies_state)]
        with self._fork_generators():
            for arguments in calls:
                outputs.append(self.method.call_intercepted(module, arguments, interceptor))
        stored = [list_state(module) * plan.modifies_state, calls * plan.modifies_containers]
        interceptor.check_outputs(stored)
        return outputs[0], list_tensors([outputs, stored])

    def _build_input_perturbation(self, axes: RowAxes, index: int) -> Callable[[Tensor], Tensor]:
        row_axes = dict(zip(map(id, list_tensors(self.arguments)), axes.inputs, strict=True))

        def perturb_input(tensor: Tensor) -> Tensor:
            axis = row_axes[id(tensor)]
            return tensor.clone() if axis is None else self._perturb_others(tensor, axis, index)

        return perturb_input

    def _perturb_weights(self, index: int) -> Weights:
        return {
            key: weight._replace(left=self._perturb_others(weight.left, 0, index))
            if isinstance(weight, Factors)
            else self._perturb_others(weight, 0, index)
            for key, weight in self.weights.items()
        }

    def _perturb_others(self, tensor: Tensor, axis: int, index: int) -> Tensor:
        """Add noise to the share of each candidate except the one at `index`."""
        if not tensor.is_floating_point():
            return tensor.clone()
        noise = torch.rand_like(tensor).mul_(0.5)
        select_rows(noise, axis, index, self.candidate_count).zero_()
        return noise.add_(tensor)

    def _is_isolated(self, actual: Tensor, expected: Tensor, index: int) -> bool:
        shape = expected.shape
        multiples = [axis for axis, size in enumerate(shape) if size % self.row_count == 0]
        if multiples:
            axis = shape.index(self.row_count) if self.row_count in shape else multiples[0]
            actual = select_rows(actual, axis, index, self.candidate_count)
            expected = select_rows(expected, axis, index, self.candidate_count)
        # The length of generated sequences depends on all rows.
        common = tuple(
            slice(min(sizes)) for sizes in zip(actual.shape, expected.shape, strict=True)
        )
        return _is_close(actual[common], expected[common], 1e-5)


def _matches_share(whole: Any, part: Any, axes: RowAxes, index: int) -> bool:
    """Tell whether the floating-point tensors in `part` are one candidate's share of `whole`."""
    wholes, parts = (
        [leaf for leaf in iterate_leaves(tree) if isinstance(leaf, Tensor | torch.Size)]
        for tree in (whole, part)
    )
    for actual, expected, (axis, is_new) in zip(wholes, parts, axes.outputs, strict=True):
        if (
            isinstance(actual, Tensor)
            and isinstance(expected, Tensor)
            and actual.is_floating_point()
        ):
            if not is_new:
                actual = select_rows(actual, axis, index, axes.candidate_count)
            elif actual.ndim > expected.ndim:
                actual = actual.select(axis, index)
            else:  # it has no row axis, and so no share
                continue
            if not _is_close(actual, expected):
                return False
    return True


def _is_close(actual: Tensor, expected: Tensor, tolerance: float | None = None) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    tolerance = tolerance or _TOLERANCES.get(expected.dtype, _DEFAULT_TOLERANCE)
    magnitude = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, 0, tolerance * magnitude, equal_nan=True)
