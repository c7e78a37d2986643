"""Serialize a traced model as ONNX or as a `torch.export` archive, and run the serialized bytes."""

import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deap_nets.errors import InputError, build_missing_extra_error
from deap_nets.runs.export.signature import BATCH_AXIS, ModelSignature

Runner = Callable[..., Sequence[Tensor]]
SIGNATURE_FILE = "signature.txt"


class FileFormat(NamedTuple):
    """The functions that write and read one format."""

    serialize: Callable[[torch.export.ExportedProgram, ModelSignature], bytes]
    load: Callable[[bytes], Runner]


def get_file_format(suffix: str) -> FileFormat:
    """Return the format for a file name suffix. An unknown or unavailable one is an error."""
    if suffix.lower() == ".pt2":
        return FileFormat(_serialize_pt2, _load_pt2)
    if suffix.lower() != ".onnx":
        raise InputError(f"The file name must end in .onnx or .pt2, got the suffix {suffix!r}.")
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise build_missing_extra_error("export", "Exporting to ONNX")
    return FileFormat(_serialize_onnx, _load_onnx)


def trace_module(
    module: nn.Module, inputs: Sequence[Tensor], signature: ModelSignature
) -> torch.export.ExportedProgram:
    """Trace `module(*inputs)`. An axis named "length" stays fixed if the model fixes it."""
    batch = torch.export.Dim(BATCH_AXIS)
    dynamic_shapes = tuple(
        {
            axis: batch if size == BATCH_AXIS else torch.export.Dim.AUTO
            for axis, size in enumerate(spec.shape)
            if isinstance(size, str)
        }
        for spec in signature.inputs
    )
    with _keep_tensor_length_symbolic(module):
        return torch.export.export(module, tuple(inputs), dynamic_shapes=(dynamic_shapes,))


def get_input_shapes(program: torch.export.ExportedProgram) -> list[Sequence[Any]]:
    """Return the traced shape of each input. The size of a dynamic axis is not an `int`."""
    nodes = {node.name: node for node in program.graph.nodes}
    return [nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs]


@contextmanager
def silence_exporters() -> Iterator[None]:
    """Suppress the exporters' warnings and graph dumps. The result is verified instead."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


@contextmanager
def _keep_tensor_length_symbolic(module: nn.Module) -> Iterator[None]:
    """Make `len(tensor)` return `tensor.shape[0]` in the files that define the submodules.

    The built-in converts a symbolic size to an `int`, which would fix the batch size of the trace.
    """
    functions = [inspect.unwrap(type(part).forward) for part in module.modules()]
    namespaces = [getattr(function, "__globals__", {}) for function in functions]
    with ExitStack() as stack:
        for namespace in namespaces:
            if "len" not in namespace and not namespace.get("__name__", "").startswith("torch."):
                namespace["len"] = _get_length
                stack.callback(namespace.pop, "len")
        yield


def _get_length(value: Any) -> Any:
    return value.__len__() if isinstance(value, Tensor) else len(value)


def _serialize_pt2(program: torch.export.ExportedProgram, signature: ModelSignature) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={SIGNATURE_FILE: str(signature)})
    return buffer.getvalue()


def _load_pt2(content: bytes) -> Runner:
    return torch.export.load(io.BytesIO(content)).module()


def _serialize_onnx(program: torch.export.ExportedProgram, signature: ModelSignature) -> bytes:
    from onnxscript import opset18 as op
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    def translate_fmax(first: Any, second: Any) -> Any:
        return op.Where(op.Or(op.Greater(first, second), op.IsNaN(second)), first, second)

    def translate_fmin(first: Any, second: Any) -> Any:
        return op.Where(op.Or(op.Less(first, second), op.IsNaN(second)), first, second)

    exported: Any = torch.onnx.export(
        program,
        input_names=[spec.name for spec in signature.inputs],
        output_names=[spec.name for spec in signature.outputs],
        custom_translation_table={
            torch.ops.aten.fmax.default: translate_fmax,
            torch.ops.aten.fmin.default: translate_fmin,
        },
        verbose=False,
    )
    model = exported.model
    exported.rename_axes(
        {
            traced: name
            for value, spec in zip(model.graph.inputs, signature.inputs, strict=True)
            for traced, name in zip(value.shape, spec.shape, strict=True)
            if isinstance(name, str)
        }
    )
    ClearMetadataAndDocStringPass()(model)  # the metadata holds stack traces with local paths
    model.doc_string = str(signature)
    return exported.model_proto.SerializeToString()


def _load_onnx(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run_session(*inputs: Tensor) -> list[Tensor]:
        pairs = zip(session.get_inputs(), inputs, strict=True)
        outputs = session.run(None, {node.name: tensor.numpy() for node, tensor in pairs})
        return list(map(torch.from_numpy, outputs))

    return run_session
