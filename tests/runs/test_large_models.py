"""Memory, 16-bit models and large frozen parts."""

import shutil
import tracemalloc
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch._C._functorch import is_batchedtensor
from torch.overrides import TorchFunctionMode

import deap_nets as dn

pytestmark = pytest.mark.filterwarnings("ignore:The option processes")


class LargestAllocation(TorchFunctionMode):
    """Records the size of the largest tensor that an operation returns."""

    byte_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        if isinstance(output, torch.Tensor) and not is_batchedtensor(output):
            self.byte_count = max(self.byte_count, output.untyped_storage().nbytes())
        return output


def compute_error(model, candidate_count=1):
    first = model[0]
    inputs = torch.ones(candidate_count, first.in_features, dtype=first.bias.dtype)
    return (model(inputs).float() - 1).square().mean(dim=1)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("algorithm", ["ga", "es", "ars"])
def test_the_population_is_never_held(algorithm, vectorized):
    model = nn.Sequential(nn.Linear(2048, 2100))
    box = dn.BlackBox(compute_error, maximize=False, vectorized=vectorized)
    options = {"algorithm": algorithm, "generations": 1, "init": "model", "processes": 1}
    dn.evolve(nn.Sequential(nn.Linear(64, 64)), box, population=2, **options)  # compiles kernels
    tracemalloc.start()  # it traces NumPy's arrays, and not torch's tensors
    try:
        with LargestAllocation() as largest:
            dn.evolve(model, box, population=12, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert largest.byte_count < 1.1 * model[0].weight.nbytes
    assert peak_bytes < 3 * model[0].weight.nbytes


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_small_steps_and_resumes(dtype, vectorized, tmp_path):
    model = nn.Sequential(nn.Linear(8, 4)).to(dtype)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    box = dn.BlackBox(compute_error, maximize=False, vectorized=vectorized)
    # A single step is far below the distance between two neighbouring values of the type.
    options = {"algorithm": "es", "init": "model", "lr": torch.finfo(dtype).eps / 10}
    options |= {"generations": 60, "population": 16, "processes": 1}
    expected = dn.evolve(model, box, **options)
    assert expected.metrics["test_score"] < compute_error(model).item()
    dn.evolve(model, box, out=tmp_path, callback=lambda state: state.generation == 40, **options)
    resumed = dn.resume(tmp_path, data=box, model=model)
    assert resumed.model[0].weight.dtype == dtype
    torch.testing.assert_close(
        resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    opened = dn.load_run(tmp_path).model
    torch.testing.assert_close(opened.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


def test_a_large_frozen_part_is_written_once(tmp_path):
    model = nn.Sequential(nn.Linear(2000, 4100), nn.Linear(4100, 1))
    original, box = deepcopy(model), dn.BlackBox(compute_error, maximize=False)
    options = {"parameters": ["1"], "algorithm": "es", "population": 4, "processes": 1}
    directory, modified_times = tmp_path / "run", set()

    def copy_unfinished_run(state):
        if state.generation > 0:
            modified_times.add((directory / "frozen.safetensors").stat().st_mtime_ns)
            shutil.copytree(directory, tmp_path / "unfinished", dirs_exist_ok=True)

    options |= {"checkpoint_every": 1e-9, "callback": copy_unfinished_run, "log_every": 1}
    result = dn.evolve(model, box, generations=3, out=directory, **options)
    assert len(modified_times) == 1
    unfinished = tmp_path / "unfinished"
    assert set(load_file(unfinished / "model.safetensors")) == {"1.weight", "1.bias"}
    assert (unfinished / "checkpoint.safetensors").stat().st_size < model[0].weight.nbytes / 100
    resumed = dn.resume(unfinished, data=box)
    torch.testing.assert_close(resumed.model[0].state_dict(), original[0].state_dict())
    for finished in (directory, unfinished):  # the whole model is in one file again
        assert not (finished / "frozen.safetensors").exists()
        saved = load_file(finished / "model.safetensors")
        torch.testing.assert_close(saved, dict(result.model.state_dict()))


def test_the_result_shares_no_memory_with_the_given_model(blobs):
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    original = deepcopy(model)
    result = dn.evolve(model, blobs, parameters=["2"], generations=2)
    for parameter in result.model.parameters():
        nn.init.zeros_(parameter)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())
