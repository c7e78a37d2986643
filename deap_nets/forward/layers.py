"""The layers that torch.nn lacks."""

from torch import Tensor, nn

from deap_nets.system.pickles import set_public_module


@set_public_module
class Heaviside(nn.Module):
    """One where the input is positive, else zero. No gradient passes through it."""

    def forward(self, x: Tensor) -> Tensor:
        return x.detach().sign().relu_()


@set_public_module
class Reshape(nn.Module):
    """Reshape each row to `shape`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def extra_repr(self) -> str:
        return str(self.shape)


class Residual(nn.Sequential):
    """Add the input to the output of the layers."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)
