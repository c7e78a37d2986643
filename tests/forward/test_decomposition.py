"""Fused layers give equal outputs when decomposed, and every matrix reaches `F.linear`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

from deap_nets.forward.decomposition import FUSED_FUNCTIONS, call_decomposed


class LinearRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.weight_ids = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in FUSED_FUNCTIONS:
            with self:
                return call_decomposed(function, types, args, kwargs)
        if function is F.linear:
            self.weight_ids.add(id(args[1]))
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def assert_decomposes(layer, *inputs):
    expected = layer.eval()(*inputs)
    with LinearRecorder() as recorder:
        actual = layer(*inputs)
    torch.testing.assert_close(actual, expected)
    assert recorder.weight_ids == {id(each) for each in layer.parameters() if each.ndim == 2}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("layer_type", "options"),
    [
        (nn.LSTM, {"batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        (nn.RNN, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 3}),
    ],
)
def test_recurrent_layers(layer_type, options, is_packed):
    x = torch.randn(5, 3, 4)
    if is_packed:
        x = pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
    assert_decomposes(layer_type(4, 6, **options), x)


@pytest.mark.parametrize("cell_type", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells(cell_type):
    cell, x = cell_type(4, 6), torch.randn(3, 4)
    assert_decomposes(cell, x, cell(x))


def test_transformer_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert_decomposes(nn.TransformerEncoder(layer, 2), torch.randn(3, 5, 8))
