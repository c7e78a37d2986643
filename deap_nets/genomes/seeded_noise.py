"""The random numbers that seeds stand for. They are the same on every device."""

import numpy as np
import torch
from torch import Tensor

from deap_nets.genomes import kernels
from deap_nets.genomes.individual import Array

# For fewer numbers, a copy from the host is faster than about twenty GPU kernel launches.
MIN_DEVICE_DRAW_SIZE = 2**18


def draw_noise(seeds: Array, size: int, device: torch.device) -> Tensor:
    """Return `size` approximately normal numbers for each seed."""
    if device.type == "cuda" and len(seeds) * size >= MIN_DEVICE_DRAW_SIZE:
        return draw_noise_in_torch(seeds, size, device)
    noise = torch.empty(len(seeds), size, dtype=torch.float32)
    kernels.fill_with_noise(noise.numpy(), seeds)
    return noise.to(device)


def draw_noise_in_torch(seeds: Array, size: int, device: torch.device) -> Tensor:
    """Compute `kernels.fill_with_noise` with tensor operations, which a GPU can run."""
    stride, first, second = np.array(kernels.MULTIPLIERS, np.uint32).view(np.int32).tolist()
    halves = np.stack([seeds, seeds >> 32]).astype(np.int32)
    low, high = torch.from_numpy(halves).to(device)[:, :, None]
    bits = torch.arange(size, dtype=torch.int32, device=device).mul_(stride) + low
    bits = _xor_shift(bits, 16).mul_(first).bitwise_xor_(high)
    bits = _xor_shift(_xor_shift(bits, 13).mul_(second), 16)
    total = bits.view(torch.uint8).view(len(seeds), size, 4).sum(dim=2, dtype=torch.float32)
    return total.sub_(kernels.BYTES_MEAN).mul_(kernels.BYTES_SCALE)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    # torch has no shift for unsigned numbers, so the extended sign bits are masked off.
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1))
