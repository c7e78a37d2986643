import random

import hypothesis
import pytest
import torch
from support import GPUS

import deap_nets as dn
from deap_nets.cli import main

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_generators():
    random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def digits():
    return dn.load_data("digits")


@pytest.fixture(scope="session")
def blobs():
    """Three classes in five features: small enough for any algorithm to take milliseconds."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(150) % 3
    return dn.load_data((torch.randn(150, 5, generator=generator) + 2 * torch.eye(3, 5)[y], y))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in a temporary directory, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run_command
