"""The compiled per-gene loops. They share one file because numba's cache tracks only that.

Random numbers are hashes of a seed and a position, so a loop carries no state from gene to gene
and compiles to SIMD. The loops are single-threaded: a second pool would compete with torch's.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from deap_nets.genomes.individual import Genes
from deap_nets.system.jit import compile_kernel, inline_kernel

f32, i32, u32 = np.float32, np.int32, np.uint32
MASKED, GAUSSIAN, POLYNOMIAL = range(3)
CACHED_GENES = 1024
BYTE_PAIR = u32(0x00FF00FF)
# The golden ratio, and the two constants of MurmurHash3's finaliser.
MULTIPLIERS = (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35)
# The mean of the sum of four random bytes, and one over its standard deviation.
BYTES_MEAN, BYTES_SCALE = 510, 21845**-0.5
ROUNDING_OFFSET = f32(1.5 * 2**23)
# A bit code: its lowest and highest value, the step between levels, and whether it is Gray.
Code = tuple[float, float, float, bool]


@intrinsic
def _reinterpret(_context: Any, value: Any) -> Any:
    """View a float32 as an int32, or the reverse."""
    result = types.int32 if value == types.float32 else types.float32

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value), emit


def _get_bound(bound: Any, gene: int) -> Any:
    """Return a gene's bound, from one number for all genes or from an array."""


@overload(_get_bound, inline="always")
def _compile_get_bound(bound, gene):  # type: ignore[no-untyped-def]  # numba compares the signatures
    if isinstance(bound, types.Array):
        return lambda bound, gene: bound[gene]
    return lambda bound, gene: f32(bound)


# NumPy's functions keep 32 bits where Python's operators widen to 64, which halves SIMD's lanes.
@inline_kernel
def _xor_shift(bits: Any, shift: int) -> Any:
    return np.bitwise_xor(bits, np.right_shift(bits, u32(shift)))


@inline_kernel
def random_bits(seed: int, position: int) -> Any:
    """Hash a 62-bit seed and a position to 32 bits."""
    stride, first, second = MULTIPLIERS
    bits = np.add(np.multiply(u32(position), u32(stride)), u32(seed))
    bits = np.bitwise_xor(np.multiply(_xor_shift(bits, 16), u32(first)), u32(seed >> 32))
    return _xor_shift(np.multiply(_xor_shift(bits, 13), u32(second)), 16)


@inline_kernel
def to_uniform(bits: Any) -> Any:
    """Map the top 23 bits into the open interval (0, 1)."""
    return (f32(i32(np.right_shift(bits, u32(9)))) + f32(0.5)) * f32(2.0**-23)


@inline_kernel
def _has_bit(bits: Any, bit: int) -> Any:
    return np.bitwise_and(bits, u32(bit)) != u32(0)


@inline_kernel
def _clamp(value: Any, low: Any, up: Any) -> Any:
    """Unlike `min` and `max`, which guard against NaN, each comparison is one instruction."""
    value = value if value > low else low
    return value if value < up else up


@inline_kernel
def _log2(value: Any) -> Any:
    """The logarithm of a positive number, to about 1e-7. libm's functions would stop SIMD."""
    # Split value = mantissa * 2**scale, the mantissa within a factor of sqrt(2) of one.
    bits = _reinterpret(f32(value))
    scale = np.right_shift(np.subtract(bits, i32(0x3F3504F3)), i32(23))
    mantissa = _reinterpret(np.subtract(bits, np.left_shift(scale, i32(23))))
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    square = ratio * ratio
    polynomial = f32(2.8853913) + square * (f32(0.9614714) + square * f32(0.59895853))
    return f32(scale) + ratio * polynomial


@inline_kernel
def exp2(power: Any) -> Any:
    """Two to a power below 128, to about 1e-7. Both polynomials are least-squares fits."""
    power = power if power > f32(-100) else f32(-100)
    rounded = power + ROUNDING_OFFSET  # its last bits now hold the nearest whole number
    fraction = power - (rounded - ROUNDING_OFFSET)
    square = fraction * fraction
    tail = f32(0.0096717072) + fraction * f32(0.0013218677)
    tail = f32(0.24022238) + fraction * f32(0.055508931) + square * tail
    polynomial = f32(1) + fraction * f32(0.69314686) + square * tail
    return _reinterpret(
        np.add(_reinterpret(polynomial), np.left_shift(_reinterpret(rounded), i32(23)))
    )


@inline_kernel
def _power(base: Any, exponent: Any) -> Any:
    return exp2(exponent * _log2(base))


@inline_kernel
def _raise_to(values: Genes, power: Any) -> None:
    """Raise numbers from 0 to 1 to a power in place. A small whole one needs only products."""
    if power != int(power) or power >= 32:
        for index in range(values.size):
            values[index] = _log2(values[index]) * power
        for index in range(values.size):
            values[index] = exp2(values[index])
        return
    # Smaller results are lost in rounding anyway, and would become slow denormals.
    integer_power, min_base = int(power), f32(2 ** (-60 / power))
    for index in range(values.size):
        base, result = values[index] if values[index] > min_base else min_base, f32(1)
        for bit in range(5):
            result *= result * (base if integer_power & (16 >> bit) else f32(1))
        values[index] = result


@compile_kernel
def clipped(genes: Genes, low: Any, up: Any) -> Genes:
    """A faster `np.clip`. Unlike in `_clamp`, NaN stays NaN."""
    result = np.empty_like(genes)
    for gene in range(genes.size):
        floor, ceiling = _get_bound(low, gene), _get_bound(up, gene)
        value = floor if genes[gene] < floor else genes[gene]
        result[gene] = ceiling if value > ceiling else value
    return result


@compile_kernel
def cross_sbx(
    child: Genes, own: Genes, other: Genes, seed: int, second: bool, eta: float, low: Any, up: Any
) -> None:
    """Fill `child` by bounded SBX. The same seed with `second` gives its sibling."""
    exponent = f32(eta + 1)
    root = f32(1) / exponent
    bits = np.empty(min(own.size, CACHED_GENES), np.uint32)
    # Short passes over a cached segment keep the SIMD units busier than one long chain of steps.
    for start in range(0, own.size, CACHED_GENES):
        end = start + CACHED_GENES
        first, partner, work = own[start:end], other[start:end], child[start:end]
        for gene in range(work.size):
            bits[gene] = random_bits(seed, np.add(u32(start), u32(gene)))
        for gene in range(work.size):
            floor, ceiling = _get_bound(low, start + gene), _get_bound(up, start + gene)
            a, b = _clamp(first[gene], floor, ceiling), _clamp(partner[gene], floor, ceiling)
            upper = _has_bit(bits[gene], 2) != second
            bound_distance = ceiling - (a if a > b else b) if upper else (a if a < b else b) - floor
            work[gene] = abs(a - b) / (abs(a - b) + bound_distance + bound_distance + f32(1e-30))
        _raise_to(work, exponent)
        for gene in range(work.size):  # the draw is narrowed to the spreads within the bounds
            draw = to_uniform(bits[gene]) * (f32(2) - work[gene])
            inside = draw <= f32(1)
            work[gene] = _log2(draw if inside else f32(2) - draw) * (root if inside else -root)
        for gene in range(work.size):  # the spread
            work[gene] = exp2(work[gene])
        for gene in range(work.size):
            floor, ceiling = _get_bound(low, start + gene), _get_bound(up, start + gene)
            a, b = _clamp(first[gene], floor, ceiling), _clamp(partner[gene], floor, ceiling)
            offset = work[gene] * abs(a - b)
            crossed = f32(0.5) * (
                a + b + (offset if _has_bit(bits[gene], 2) != second else -offset)
            )
            work[gene] = _clamp(crossed, floor, ceiling) if _has_bit(bits[gene], 1) else a


@compile_kernel
def cross_uniform(child: Genes, own: Genes, other: Genes, seed: int, indpb: float) -> None:
    """Fill `child` with each gene from `other` with probability `indpb`, and else from `own`."""
    threshold = f32(indpb)
    for gene in range(own.size):
        a, b = own[gene], other[gene]
        child[gene] = b if to_uniform(random_bits(seed, gene)) < threshold else a


@compile_kernel
def draw_positions(size: int, seed: int, indpb: float) -> Any:
    """Pick each of `size` positions with probability `indpb`, by drawing the gaps between picks."""
    if indpb >= 1:
        return np.arange(size)
    expected = size * indpb
    positions = np.empty(min(size, int(expected + 10 * math.sqrt(expected)) + 20), np.int64)
    rate, position, count = 1 / math.log1p(-indpb), -1.0, 0
    while indpb > 0 and count < positions.size:
        uniform = (random_bits(~seed, count) + 0.5) * 2.0**-32
        position += 1 + np.floor(math.log(uniform) * rate)
        if position >= size:
            break
        positions[count] = position
        count += 1
    return positions[:count]


@compile_kernel
def mutate(
    genes: Genes, seed: int, indpb: float, kind: int, size: float, low: Any, up: Any
) -> None:
    """Mutate a random share of `genes` in place. For POLYNOMIAL, `size` is eta."""
    positions = draw_positions(genes.size, seed, indpb)
    values = genes[positions]
    scale = f32(size)
    if kind == MASKED:
        for draw_index in range(values.size):
            values[draw_index] += scale * (
                f32(2) * to_uniform(random_bits(seed, draw_index)) - f32(1)
            )
    elif kind == GAUSSIAN:
        for draw_index in range(values.size):
            radius = np.sqrt(f32(-2) * np.log(to_uniform(random_bits(seed, 2 * draw_index))))
            angle = f32(2 * math.pi) * to_uniform(random_bits(seed, 2 * draw_index + 1))
            values[draw_index] += scale * radius * np.cos(angle)
    else:
        exponent = scale + f32(1)
        for draw_index in range(values.size):
            floor, ceiling = (
                _get_bound(low, positions[draw_index]),
                _get_bound(up, positions[draw_index]),
            )
            value, span = _clamp(values[draw_index], floor, ceiling), ceiling - floor
            draw = f32(2) * to_uniform(random_bits(seed, draw_index))
            down = draw < f32(1)
            draw = draw if down else f32(2) - draw
            slack = (ceiling - value if down else value - floor) / span
            mixed = draw + (f32(1) - draw) * _power(slack, exponent)
            step = (f32(1) - _power(mixed, f32(1) / exponent)) * span
            values[draw_index] = value - step if down else value + step
    for draw_index, gene in enumerate(positions):
        genes[gene] = _clamp(values[draw_index], _get_bound(low, gene), _get_bound(up, gene))


@inline_kernel
def _to_word(gene: Any, code: Code) -> Any:
    low, up, quantum, gray = code
    level = u32(i32(np.rint((_clamp(gene, f32(low), f32(up)) - f32(low)) / f32(quantum))))
    return _xor_shift(level, 1) if gray else level


@inline_kernel
def _to_gene(word: Any, code: Code) -> Any:
    low, up, quantum, gray = code
    level = (
        _xor_shift(_xor_shift(_xor_shift(_xor_shift(_xor_shift(word, 16), 8), 4), 2), 1)
        if gray
        else word
    )
    return _clamp(f32(i32(level)) * f32(quantum) + f32(low), f32(low), f32(up))


@compile_kernel
def encode(genes: Genes, code: Code) -> Any:
    """Return the word of each gene's nearest level."""
    words = np.empty(genes.size, np.int32)
    for gene in range(genes.size):
        words[gene] = _to_word(genes[gene], code)
    return words


@compile_kernel
def decode(words: Any, code: Code) -> Genes:
    """Invert `encode`."""
    genes = np.empty(words.size, np.float32)
    for gene in range(words.size):
        genes[gene] = _to_gene(u32(words[gene]), code)
    return genes


@compile_kernel
def mixed_bits(own: Genes, other: Genes, seed: int, code: Code) -> Genes:
    """Return `own` with each bit taken from `other` with probability one half."""
    words, others = encode(own, code), encode(other, code)
    for gene in range(words.size):
        differing = np.bitwise_xor(words[gene], others[gene])
        taken = np.bitwise_and(differing, i32(random_bits(seed, gene)))
        words[gene] = np.bitwise_xor(words[gene], taken)
    return decode(words, code)


@compile_kernel
def flip_bits(genes: Genes, seed: int, indpb: float, bits: int, code: Code) -> None:
    """Flip a random share of the bits in place."""
    for position in draw_positions(genes.size * bits, seed, indpb):
        gene, bit = divmod(position, bits)
        genes[gene] = _to_gene(np.bitwise_xor(_to_word(genes[gene], code), u32(1 << bit)), code)


@compile_kernel
def fill_with_noise(noise: Any, seeds: Any) -> None:
    """Fill each row with the numbers that its seed stands for.

    Each is the sum of four random bytes, which is close to normal, with mean 0 and variance 1.
    """
    for row in range(seeds.size):
        seed, values = seeds[row], noise[row]
        for index in range(values.size):
            bits = random_bits(seed, index)
            even, odd = bits, np.right_shift(bits, u32(8))
            pairs = np.add(np.bitwise_and(even, BYTE_PAIR), np.bitwise_and(odd, BYTE_PAIR))
            total = np.right_shift(np.multiply(pairs, u32(0x10001)), u32(16))
            values[index] = (f32(i32(total)) - f32(BYTES_MEAN)) * f32(BYTES_SCALE)


@compile_kernel
def swarm_velocity(
    velocity: Genes,
    position: Genes,
    own_best: Genes,
    swarm_best: Genes,
    seed: int,
    inertia: float,
    acceleration: float,
) -> Genes:
    """Return a particle's next velocity, drawn towards its own best position and the swarm's."""
    result, inertia_weight, attraction = np.empty_like(velocity), f32(inertia), f32(acceleration)
    for gene in range(velocity.size):
        own = to_uniform(random_bits(seed, gene)) * (own_best[gene] - position[gene])
        social = to_uniform(random_bits(~seed, gene)) * (swarm_best[gene] - position[gene])
        speed = inertia_weight * velocity[gene] + attraction * (own + social)
        result[gene] = speed if abs(speed) > f32(1e-20) else f32(0)  # denormals are very slow
    return result
