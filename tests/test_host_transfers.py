"""On a GPU, a generation may wait for the host only once, to copy its scores."""

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import deap_nets as dn

HOST_READS = {
    *(Tensor.numpy, Tensor.cpu, Tensor.tolist, Tensor.item, Tensor.nonzero, Tensor.equal),
    *(Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__array__, torch.equal),
}


class HostReadCounter(TorchFunctionMode):
    """Counts the calls that would copy a tensor from a GPU, or wait for its value."""

    count = 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        self.count += function in HOST_READS
        return function(*args, **kwargs or {})


def count_reads_in_a_generation(monkeypatch, model, data, **options):
    # On the CPU, these two use NumPy views of tensors. On a GPU they use tensor operations.
    from deap_nets.forward import dense_chain
    from deap_nets.genomes import noise, seeded_noise

    monkeypatch.setattr(noise, "draw_noise", seeded_noise.draw_noise_in_torch)
    monkeypatch.setattr(dense_chain, "bind_compiled_chain", lambda *_: None)
    counts = []
    with HostReadCounter() as counter:
        options |= {"generations": 8, "log_every": 100, "population": 8}
        dn.evolve(model, data, callback=lambda _: counts.append(counter.count), **options)
    return counts[6] - counts[5]


@pytest.mark.parametrize("algorithm", ["ga", "es", "ars"])
def test_on_a_data_set(algorithm, digits, monkeypatch):
    assert (
        count_reads_in_a_generation(monkeypatch, "mlp", digits, algorithm=algorithm, batch_size=64)
        == 1
    )


@pytest.mark.parametrize("algorithm", [None, "ga", "es"])
def test_on_a_vectorized_black_box(algorithm, monkeypatch):
    def compute_returns(model, candidate_count):
        state = torch.randn(candidate_count, 40)
        for _ in range(3):
            state = state + model(state)
        return -state.square().sum(1)

    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
    box = dn.BlackBox(compute_returns, vectorized=True)
    assert count_reads_in_a_generation(monkeypatch, model, box, algorithm=algorithm) == 1
