"""Models for every scoring path, each with the shape of its rows and the path that it takes."""

import torch
import torch.nn.functional as F
from support import OwnNet
from torch import nn

import deap_nets as dn


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.conv = nn.Linear(36, 3), nn.Conv2d(2, 4, 3)

    def forward(self, x):
        x = F.dropout(F.max_pool2d(F.relu(self.conv(x)), 2), 0.5, self.training)
        return F.log_softmax(self.out(x.view(x.size(0), -1)), dim=1)


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(6, 6), nn.Linear(6, 3), forward
        self.gain = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return self.run(self, x)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.out(self.rnn(x)[0][:, -1])


class ResidualConvolution(Functional):
    def __init__(self):
        super().__init__()
        self.inner = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        x = self.conv(x)
        x = self.inner(x.relu()) + x
        return self.out(F.avg_pool2d(x, 2).flatten(1))


def run_skip_connections(model, x):
    x = model.a(x)
    return model.b(x + (x + model.a(x).tanh()).relu())


def build_hooked():
    model = nn.Linear(6, 3)
    model.register_forward_hook(lambda _module, _inputs, output: output.clamp(max=1))
    return model


def build_tied():
    shared = nn.Linear(6, 6)
    return nn.Sequential(shared, nn.Tanh(), shared, nn.Linear(6, 3))


def randomize_statistics(layer):
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def freeze_layer(layer):
    return layer.requires_grad_(False)


def dense(*middle):
    return nn.Sequential(nn.Linear(6, 6), *middle, nn.Linear(6, 3))


FLAT, IMAGE = (6,), (2, 8, 8)
MODELS = {
    "linear": (lambda: nn.Linear(6, 3, bias=False), FLAT, "stacked"),
    "own class": (lambda: OwnNet(6, 3), FLAT, "stacked"),
    "heaviside": (lambda: dense(dn.Heaviside()), FLAT, "stacked"),
    "norms": (
        lambda: dense(randomize_statistics(nn.BatchNorm1d(6)), nn.GELU(), nn.LayerNorm(6)),
        FLAT,
        "stacked",
    ),
    "dropout": (lambda: dense(nn.ReLU(inplace=True), nn.Dropout(0.5)), FLAT, "stacked"),
    "frozen middle": (lambda: dense(freeze_layer(nn.Linear(6, 6)), nn.Softmax(1)), FLAT, "stacked"),
    "frozen stem": (
        lambda: nn.Sequential(freeze_layer(nn.Linear(6, 6)), *dense()),
        FLAT,
        "stacked",
    ),
    "writes its input": (lambda: nn.Sequential(nn.LeakyReLU(0.3, True), *dense()), FLAT, "stacked"),
    "tied": (build_tied, FLAT, "stacked"),
    "cnn": (lambda: dn.build_model("cnn", IMAGE, 3, [3, 4]), IMAGE, "stacked"),
    "odd pooling": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 2, (2, 4)), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3)
        ),
        IMAGE,
        "stacked",
    ),
    "functional": (Functional, IMAGE, "stacked"),
    "grouped": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, padding="same"),
            randomize_statistics(nn.BatchNorm2d(4)),
            nn.Conv2d(4, 6, 3, stride=2, groups=2, bias=False),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(6, 3),
        ),
        IMAGE,
        "stacked",
    ),
    "conv1d": (
        lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(2, 3)),
        (3, 4),
        "stacked",
    ),
    "reflecting": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 1, 3, 4, 1, padding_mode="reflect"), nn.Flatten(), nn.Linear(4, 3)
        ),
        IMAGE,
        "loop",
    ),
    "skip": (lambda: Custom(run_skip_connections), FLAT, "stacked"),
    "convolutional skip": (ResidualConvolution, IMAGE, "stacked"),
    "gated": (lambda: Custom(lambda m, x: m.b(x + m.a(x) * m.gain)), FLAT, "vmap"),
    "subclass": (lambda: Doubled(6, 3), FLAT, "vmap"),
    "hooked": (build_hooked, FLAT, "vmap"),
    "mixes rows": (lambda: Custom(lambda m, x: m.b(m.a(x - x.mean(dim=0)))), FLAT, "vmap"),
    "branches": (
        lambda: Custom(lambda m, x: m.b(x if m.a.bias.sum() > 0 else m.a(x))),
        FLAT,
        "loop",
    ),
    "recurrent": (Recurrent, (3, 4), "loop"),
}


def random_data(shape, rows=70):
    x, y = torch.randn(rows, *shape), torch.arange(rows) % 3
    return dn.Dataset(train=(x, y), validation=(x, y))
