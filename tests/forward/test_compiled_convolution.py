"""The fused convolution and pooling gives the outputs of torch's own layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import compute_plain_loss
from torch import nn
from zoo import random_data

import deap_nets as dn
from deap_nets.forward.compiled_convolution import bind_pooled_convolution
from deap_nets.system.devices import limit_torch_threads


def draw_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    groups=st.integers(1, 3),
    inputs=st.integers(1, 4),
    outputs=st.integers(1, 35),
    size=draw_pairs(10, 15),
    kernel=draw_pairs(1, 4),
    stride=draw_pairs(1, 3),
    padding=draw_pairs(0, 2),
    dilation=draw_pairs(1, 2),
    has_bias=st.booleans(),
)
def test_outputs_equal_torchs_for_any_geometry(
    groups, inputs, outputs, size, kernel, stride, padding, dilation, has_bias
):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation)
    weight, bias = torch.randn(groups, *layer.weight.shape), torch.randn(groups, outputs) * has_bias
    x = torch.randn(3, groups * inputs, *size)
    forward = bind_pooled_convolution(layer, (inputs, *size), weight, bias if has_bias else None)
    convolved = F.conv2d(x, weight.flatten(0, 1), bias.flatten(), stride, padding, dilation, groups)
    torch.testing.assert_close(forward(x), F.max_pool2d(convolved, 2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("position", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_nan_at_any_position_of_a_window_is_propagated(position):
    x = torch.ones(1, 1, 2, 4)
    x[0, 0][position] = torch.nan
    forward = bind_pooled_convolution(nn.Conv2d(1, 1, 1), (1, 2, 4), torch.ones([1] * 5), None)
    assert forward(x).isnan().flatten().tolist() == [True, False]


def test_images_of_another_size_are_rejected():
    forward = bind_pooled_convolution(nn.Conv2d(1, 1, 1), (1, 4, 4), torch.ones([1] * 5), None)
    with pytest.raises(RuntimeError, match=r"shape \(1, 4, 4\)"):
        forward(torch.ones(1, 1, 2, 2))


def test_scores_equal_a_plain_loop_on_any_number_of_threads():
    data = random_data((2, 16, 16), rows=200)
    toolbox = dn.make_toolbox(dn.build_model("cnn", (2, 16, 16), 3), data, memory_budget=2)
    assert toolbox.evaluator.problem.network.has_serial_kernels
    population, scores = toolbox.population(n=5), []
    for thread_count in (1, 3):
        with limit_torch_threads(thread_count):
            scores.append(toolbox.map(toolbox.evaluate, population))
            assert torch.get_num_threads() == thread_count
    expected = [compute_plain_loss(toolbox.to_model(each), data.train) for each in population]
    assert scores[0] == scores[1]
    np.testing.assert_allclose(np.ravel(scores[0]), expected, rtol=1e-4)
