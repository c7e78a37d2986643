"""Containers, Windows, CUDA and other versions of torch, mocked where necessary."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from deap_nets.executors import pool
from deap_nets.models import convolutional, extraction, pretraining
from deap_nets.runs import architecture
from deap_nets.system import limits
from deap_nets.system.devices import use_exact_cudnn

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
CGROUP_V2_FILES = {
    "memory.max": 900,
    "memory.current": 700,
    "memory.stat": "anon 600\ninactive_file 100\n",
}
CGROUP_V1_FILES = {
    "memory.limit_in_bytes": 900,
    "memory.usage_in_bytes": 700,
    "memory.stat": "inactive_file 5\ntotal_inactive_file 60\ntotal_active_file 40\n",
}


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("0::/", {"": CGROUP_V2_FILES}, 300),
        (
            "0::/job/step",
            {"job": CGROUP_V2_FILES, "job/step": CGROUP_V2_FILES | {"memory.max": "max"}},
            300,
        ),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", {"memory": CGROUP_V1_FILES}, 300),
        ("4:memory:/", {"memory": CGROUP_V1_FILES | {"memory.limit_in_bytes": 2**63 - 4096}}, 5000),
        ("0::/", {}, 5000),
    ],
)
def test_free_memory_respects_the_cgroup_limit(membership, groups, free, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(str(content))
    monkeypatch.setattr(limits, "CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert limits.get_free_memory() == free


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mapped files")
def test_no_mapped_file_is_replaced_or_deleted(tmp_path, monkeypatch):
    def reject_mapped_files(original):
        def change(path, *others, **options):
            mapped = Path("/proc/self/maps").read_text()
            if any(str(each) in mapped for each in (path, *others)):
                raise PermissionError(path)
            return original(path, *others, **options)

        return change

    monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path))
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, reject_mapped_files(getattr(Path, name)))
    x, epochs = torch.randn(8, 3), []

    def interrupt_second_epoch(*arguments):
        epochs.append(arguments[4])
        if len(epochs) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(pretraining, "_train_epoch", interrupt_second_epoch)
    model, options = nn.Linear(3, 3), {"epochs": 2, "augmentation": "none", "device": CPU}
    with pytest.raises(KeyboardInterrupt):
        pretraining.pretrain(model, x, None, **options)
    pretraining.pretrain(model, x, None, **options)
    assert epochs == [0, 1, 1]
    extraction.extract_features(model, x, device=CPU)
    model.forward = torch.neg  # which makes the cached features stale
    assert torch.equal(extraction.extract_features(model, x, device=CPU)[0], -x)


def test_a_worker_exits_with_its_parent_even_if_getppid_is_unchanged(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        events = []

        def kill_parent(_seconds):
            assert not events
            events.append("waited")
            parent.kill()
            parent.wait()

        monkeypatch.setattr(os, "getppid", lambda: parent.pid)
        monkeypatch.setattr(os, "_exit", events.append)
        monkeypatch.setattr(pool, "time", SimpleNamespace(sleep=kill_parent))
        pool._exit_with_parent(parent.pid)
    assert events == ["waited", 1]


def get_cudnn_precisions():
    """Return cuDNN's precisions under each global one, which shows what they inherit."""
    cudnn, precisions = torch.backends.cudnn, []
    for precision in ("ieee", "tf32", "none"):
        torch.backends.fp32_precision = precision
        precisions.append([each.fp32_precision for each in (cudnn, cudnn.conv, cudnn.rnn)])
    return precisions


def test_exact_cudnn_preserves_the_inheritance_of_precisions():
    before, cudnn = get_cudnn_precisions(), torch.backends.cudnn
    with use_exact_cudnn(CUDA):
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "ieee")
    assert get_cudnn_precisions() == before


@pytest.mark.parametrize("size", [(8, 8), (28, 45)])
def test_the_autoencoder_resizes_without_torchs_bilinear_gradient(size):
    model, x = convolutional.build_autoencoder((1, *size)), torch.randn(2, 1, 22, 30)
    expected = nn.Upsample(size, mode="bilinear")(x)
    torch.testing.assert_close(model[-1](x), expected, atol=1e-5, rtol=0)
    assert "Upsample" not in model(torch.randn(2, 1, *size)).grad_fn.name()


def test_a_layer_is_described_by_its_chosen_arguments_so_that_another_torch_can_build_it():
    assert architecture.describe_module(nn.BatchNorm2d(4))["arguments"] == {"num_features": 4}
    arguments = {"num_features": 4, "eps": 0.5, "affine": True, "bias": True}
    assert architecture.rebuild_module({"layer": "BatchNorm2d", "arguments": arguments}).eps == 0.5
