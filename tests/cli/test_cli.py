import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import OwnNet, write_image_directory
from torch import nn

import deap_nets as dn

FAST_FLAGS = ("--generations", 40, "--no-figures", "--out", "run")


def parse_rows(output):
    return list(csv.DictReader(io.StringIO(output)))


def test_help_imports_no_torch_and_explains_every_flag():
    code = (
        "import sys; from deap_nets.cli import main\n"
        "for command in ('train', 'resume', 'compare', 'predict', 'play', 'export', 'plot'):\n"
        "    main([command, '--help'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "The maximum duration" in process.stdout


def test_help_has_no_algorithm_name_without_a_description(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    _, output, _ = cli("train", "--help")
    assert "memetic, nsga2: Offspring replace" in output
    assert not re.findall(r"\w: +(?:\[choices|│)", output)


def test_a_vectorized_run_is_trained_resumed_and_played(cli):
    flags = ("--env", "CartPole-v1", "--vectorized", "--population", 8, "--generations", 1)
    assert cli("train", *flags, *FAST_FLAGS[2:])[0] == 0
    assert json.loads(Path("run/config.json").read_text())["data"]["source"]["vectorized"]
    assert "2 generations" in cli("resume", "run", "--generations", 2, "--no-figures")[1]
    assert "mean return" in cli("play", "run", "--episodes", 2)[1]


def test_train_resume_and_plot(cli):
    status, output, _ = cli(
        "train", "--generations", 5, "--model", "mlp", "--hidden", 6, 4, "--bounds", -1, 1
    )
    (run_directory,) = Path("runs").iterdir()
    assert (status, "accuracy" in output) == (0, True)
    assert {"config.json", "history.csv", "result.json", "model.safetensors"} < {
        p.name for p in run_directory.iterdir()
    }
    assert {"curves-loss", "roc", "confusion", "weights"} < {
        p.stem for p in (run_directory / "figures").iterdir()
    }
    assert cli("resume", run_directory, "--generations", 8, "--no-figures")[0] == 0
    assert json.loads((run_directory / "result.json").read_text())["generations"] == 8
    cli("train", "--algorithm", "pso", "--batch-size", "all", *FAST_FLAGS)
    status, output, _ = cli("plot", run_directory, "run")
    assert [Path(line).exists() for line in output.split()] == [True] * 3


def test_predict_gives_original_labels_and_keeps_formulas_as_text(cli):
    labels = ["=1+1", "-1", "@x", "plain"]
    lines = [f"{n % 4 * 10 + n / 100},{n % 3},{labels[n % 4]}" for n in range(80)]
    Path("t.csv").write_text("\n".join(["a,b,kind", *lines]))
    Path("new.csv").write_text("B;extra;A\n0;x;0,4\n1;x;10,4\n2;x;20,4\n0;x;30,4\n")
    cli("train", "--data", "t.csv", "--target", "kind", "--generations", 300, *FAST_FLAGS[2:])
    predicted = parse_rows(cli("predict", "run", "new.csv")[1])
    assert [row["label"] for row in predicted] == ["'=1+1", "-1", "'@x", "plain"]
    assert sum(float(predicted[0][f"p_{label}"]) for label in labels) == pytest.approx(1, abs=1e-4)
    Path("short.csv").write_text("a,c\n1,2\n")
    assert "'b'" in cli("predict", "run", "short.csv")[2]


def test_predict_reads_arrays_and_plain_rows_for_named_data(cli):
    cli("train", *FAST_FLAGS)
    x = np.arange(192).reshape(3, 64) % 17
    np.save("x.npy", x)
    np.savetxt("x.csv", x, delimiter=",")
    expected = list(map(str, dn.load_run("run").predict(x)))
    for name in ("x.npy", "x.csv"):
        assert [row["label"] for row in parse_rows(cli("predict", "run", name)[1])] == expected


def test_export_prints_the_inputs_and_outputs_of_the_file(cli):
    cli("train", *FAST_FLAGS)
    status, output, errors = cli("export", "run", "models/digits.pt2")
    assert (status, errors) == (0, "")
    assert "input: float32 (batch, 8, 8, 1). Pixels from 0 to 16" in output
    assert "class_index: int64 (batch). An index in [0, 1, 2," in output
    pixels = torch.arange(192.0).view(3, 8, 8, 1) % 17
    indices, _ = torch.export.load("models/digits.pt2").module()(pixels)
    assert indices.tolist() == dn.load_run("run").predict(pixels).tolist()


def test_export_takes_the_input_shape_of_a_black_box(cli):
    box = dn.BlackBox(lambda model: model(torch.ones(1, 2, 5)).sum())
    dn.evolve(nn.Sequential(nn.Conv1d(2, 1, 3)), box, generations=1, processes=1, out="run")
    assert "--input-shape" in cli("export", "run", "model.pt2")[2]
    _, output, _ = cli("export", "run", "model.pt2", "--input-shape", 2, 5)
    assert "output: float32 (batch, 1, 3)" in output


def test_a_directory_of_photos(cli, tmp_path):
    write_image_directory(tmp_path / "photos")
    cli("train", "--data", "photos", "--image-size", 8, *FAST_FLAGS)
    predicted = parse_rows(cli("predict", "run", "photos")[1])
    assert [row["label"] for row in predicted] == [
        Path(row["file"]).parent.name for row in predicted
    ]
    assert len(predicted) == 16


def test_an_own_model_starts_warm_and_its_code_runs_only_when_trusted(cli):
    start = OwnNet()
    torch.save(start.state_dict(), "start.pt")
    np.save("x.npy", np.zeros((1, 64)))
    assert (
        cli(
            "train",
            "--model",
            "support:OwnNet",
            "--weights",
            "start.pt",
            "--parameters",
            "out",
            *FAST_FLAGS,
        )[0]
        == 0
    )
    for command in (("predict", "run", "x.npy"), ("resume", "run", "--no-figures")):
        assert "--trust" in cli(*command)[2]
        assert cli(*command, "--trust")[0] == 0
    assert torch.equal(dn.load_run("run", trust=True).model.hidden.weight, start.hidden.weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--data", "nowhere.csv"], "nowhere.csv"),
        (["train", "--algorithm", "neat"], "neat"),
        (["train", "--population", "0"], "population"),
        (["train", "--model", "no.such:thing"], "ModuleNotFoundError"),
        (["train", "--weights", "none.pt"], "none.pt"),
        (["train", "--target", "x"], "no effect"),
        (["train", "--vectorized"], "--env"),
        (["compare", "--algorithms", "ga", "es", "--vectorized"], "--env"),
        (["resume", "."], "not a run directory"),
        (["predict", ".", "none.csv"], "does not exist"),
        (["plot", "none"], "not a run directory"),
    ],
)
def test_an_invalid_argument_exits_non_zero_without_a_traceback(cli, arguments, message):
    status, output, errors = cli(*arguments)
    assert status != 0
    assert message in errors
    assert "Traceback" not in errors + output
