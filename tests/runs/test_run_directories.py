import errno
import json
import os
import signal
import subprocess
import sys
import time
from functools import reduce

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from support import OwnNet, assert_same_run, get_small_options, weights
from torch import nn

import deap_nets as dn


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name[0] != "."}


def test_load_run_returns_the_saved_result(digits, tmp_path):
    model = nn.Sequential(nn.Linear(64, 6), nn.BatchNorm1d(6), nn.LeakyReLU(0.3), nn.Linear(6, 10))
    result = dn.evolve(model, digits, out=tmp_path, **get_small_options("nsga2"))
    opened, raw = dn.load_run(tmp_path), np.arange(192).reshape(3, 64) % 17
    assert_same_run(opened, result)
    assert opened.metrics == result.metrics == json.loads((tmp_path / "result.json").read_text())
    assert (opened.front, opened.front.rows()) == (result.front, result.front.rows())
    np.testing.assert_array_equal(opened.predict_proba(raw), result.predict_proba(raw))
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(weights(model), weights(result.model))


def test_a_run_is_never_overwritten(digits, tmp_path):
    dn.evolve("linear", digits, generations=1, out=tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(dn.InputError, match="never overwritten"):
        dn.evolve("mlp", digits, generations=1, out=tmp_path)
    assert read_files(tmp_path) == before


def test_two_writers_cannot_share_a_directory(digits, tmp_path):
    def resume_concurrently(_state):
        with pytest.raises(dn.InputError, match="Another process"):
            dn.resume(tmp_path)
        return True

    assert (
        dn.evolve("linear", digits, out=tmp_path, callback=resume_concurrently).stopped
        == "callback"
    )


def test_a_finished_run_is_extended_or_left_as_it_is(digits, tmp_path):
    first = dn.evolve(
        "linear", digits, out=tmp_path, **get_small_options("steady-state", generations=5)
    )
    assert_same_run(dn.resume(tmp_path), first)
    assert_same_run(
        dn.resume(tmp_path, generations=10),
        dn.evolve("linear", digits, **get_small_options("steady-state")),
    )
    assert dn.load_run(tmp_path).settings["generations"] == 10


def test_changed_data_is_rejected_and_moved_data_is_accepted(tmp_path):
    x, y, path = (
        np.random.default_rng(0).normal(size=(50, 3)),
        np.arange(50) % 2,
        tmp_path / "a.npz",
    )
    np.savez(path, x=x, y=y)
    dn.evolve("linear", dn.load_data(path), generations=2, out=tmp_path / "run")
    moved = path.rename(tmp_path / "b.npz")
    assert dn.resume(tmp_path / "run", data=moved, generations=3).metrics["generations"] == 3
    x[7, 1] += 0.01
    np.savez(moved, x=x, y=y)
    with pytest.raises(dn.InputError, match="data has changed"):
        dn.resume(tmp_path / "run")


def test_resume_requires_code_and_in_memory_data(blobs, tmp_path):
    objective = dn.Objective(
        lambda outputs, y: nn.functional.multi_margin_loss(outputs, y), name="hinge"
    )
    dn.evolve(OwnNet(5, 3), blobs, objectives=[objective], generations=2, out=tmp_path)
    given = {"objectives": [objective], "data": blobs, "model": OwnNet(5, 3)}
    for name in given:
        with pytest.raises(dn.InputError, match=f"as {name}"):
            dn.resume(tmp_path, **{key: given[key] for key in given if key != name})
    assert type(dn.resume(tmp_path, generations=4, **given).model) is OwnNet


def test_a_full_disk_leaves_the_last_checkpoint_usable(digits, tmp_path, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(state):
        if state.generation == 6:
            monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OSError, match=r"No space.*checkpoint\.safetensors"):
        dn.evolve(
            "linear",
            digits,
            out=tmp_path,
            checkpoint_every=0,
            callback=fill_disk,
            **get_small_options("ga"),
        )
    monkeypatch.undo()
    assert dn.load_run(tmp_path).logbook[-1]["generation"] == 5
    assert_same_run(dn.resume(tmp_path), dn.evolve("linear", digits, **get_small_options("ga")))


@pytest.mark.parametrize("name", ["config.json", "checkpoint.safetensors", "model.safetensors"])
def test_a_damaged_file_is_named(name, digits, tmp_path):
    dn.evolve("linear", digits, generations=1, out=tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with pytest.raises(dn.InputError, match=name):
        dn.resume(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 3', '"format": 4', "newer release"),
        ('"Linear"', '"DataParallel"', "unknown layer"),
    ],
)
def test_an_unknown_format_or_layer_is_rejected(old, new, message, digits, tmp_path):
    dn.evolve("linear", digits, generations=1, out=tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(dn.InputError, match=message):
        dn.load_run(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_signals_at_any_moment_lose_nothing(digits, tmp_path):
    options = ["--generations=400", "--population=8", "--checkpoint-every=0", f"--out={tmp_path}"]
    checkpoint, arguments = tmp_path / "checkpoint.safetensors", ["train", *options]
    for signal_number, status in (
        (signal.SIGKILL, -9),
        (signal.SIGINT, 130),
        (signal.SIGTERM, 143),
    ):
        before = checkpoint.exists() and checkpoint.read_bytes()
        command = [sys.executable, "-m", "deap_nets", *arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            while child.poll() is None and not (
                (tmp_path / "config.json").exists() and checkpoint.read_bytes() != before
            ):
                time.sleep(0.005)
            child.send_signal(signal_number)
            assert (child.wait(), child.stderr.read()) == (status, b"")
        arguments = ["resume", str(tmp_path)]
    resumed = dn.resume(tmp_path, checkpoint_every=60)
    assert_same_run(resumed, dn.evolve("linear", digits, generations=400, population=8))


def test_the_config_and_the_weights_are_enough_to_predict(digits, tmp_path):
    result, raw = dn.evolve("mlp", digits, generations=3, out=tmp_path), np.eye(64) * 16
    for name in read_files(tmp_path).keys() - {"config.json", "model.safetensors"}:
        (tmp_path / name).unlink()
    opened = dn.load_run(tmp_path)
    assert torch.equal(opened.outputs(raw), result.outputs(raw))
    assert "without its history" in repr(opened)


@pytest.mark.parametrize("content", [b"", b"[1]", b"{}", b'{"seconds": "long"}'])
@pytest.mark.parametrize("name", ["result.json", "result.safetensors", "checkpoint.safetensors"])
def test_a_damaged_record_does_not_block_prediction(name, content, blobs, tmp_path):
    result = dn.evolve("linear", blobs, generations=2, out=tmp_path)
    if name.startswith("checkpoint"):
        (tmp_path / "result.json").unlink()
    (tmp_path / name).write_bytes(content)
    with pytest.warns(UserWarning, match=name):
        opened = dn.load_run(tmp_path)
    assert torch.equal(opened.outputs(blobs.test.x), result.outputs(blobs.test.x))
    assert len(opened.logbook) == (0 if name.startswith("checkpoint") else 3)
    assert repr(opened).startswith("units")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, ...) for key in ("stage_one", "origin.model", "data.fingerprint", "model.frozen")),
        *((key, ...) for key in ("settings.seed", "settings.population", "model.head.parts")),
        ("settings.generations", "many"),
        ("settings.generatoins", 5),
        ("data.source", "digits"),
        ("transform.shape", None),
        ("model.evolved", ["nothing"]),
        ("model.head.parts.1.arguments.in_features", ...),
        ("model.head.parts.1.arguments.in_features", "64"),
    ],
)
def test_an_edited_config_names_the_file_and_the_key(key, value, digits, tmp_path, cli):
    dn.evolve("linear", digits, generations=1, out=tmp_path)
    config, (*parents, last) = json.loads((tmp_path / "config.json").read_text()), key.split(".")
    owner = reduce(dict.get, parents, config)
    owner[last] = value
    if value is ...:
        del owner[last]
    (tmp_path / "config.json").write_text(json.dumps(config))
    for open_run in (dn.load_run, dn.resume):
        with pytest.raises(dn.InputError, match=rf"config\.json.*{last}"):
            open_run(tmp_path)
    status, _, errors = cli("resume", tmp_path)
    assert (status, last in errors) == (1, True)


@pytest.mark.slow
def test_a_killed_islands_process_loses_no_round(blobs, tmp_path):
    existing_children = psutil.Process().children()

    def kill_workers(state):
        if state.generation == 2:
            for child in psutil.Process().children():
                if child not in existing_children and "LokyProcess" in " ".join(child.cmdline()):
                    child.kill()

    options = get_small_options("ring", generations=6)
    with pytest.raises(dn.ClusterError, match="killed"):
        dn.evolve("linear", blobs, out=tmp_path, processes=2, callback=kill_workers, **options)
    assert dn.load_run(tmp_path).logbook[-1]["generation"] == 2
    assert_same_run(dn.resume(tmp_path, data=blobs), dn.evolve("linear", blobs, **options))


def test_tied_weights_load_under_one_name_and_missing_ones_do_not(blobs, tmp_path):
    def build_model(tied):
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3))
        model[1].weight = model[0 if tied else 1].weight
        return model

    saved, path = build_model(tied=True), tmp_path / "tied.safetensors"
    safetensors.torch.save_model(saved, str(path))
    options = {"weights": path, "parameters": ["2"], "generations": 1}
    assert torch.equal(
        dn.evolve(build_model(tied=True), blobs, **options).model[1].weight, saved[0].weight
    )
    with pytest.raises(dn.InputError, match=r"Missing keys: 1\.weight"):
        dn.evolve(build_model(tied=False), blobs, **options)
