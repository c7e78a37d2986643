import array
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
from deap import tools
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp, kstest

from deap_nets import Individual, InputError
from deap_nets import operators as ops
from deap_nets.encodings import BitEncoding, cx_bits, mut_flip_bits
from deap_nets.genomes import kernels

genes = st.lists(st.floats(-1.5, 1.5, width=32), min_size=1, max_size=40)
etas = st.floats(0, 200)
seeds = st.integers(0, 2**32)


def filled(value, size=20_000):
    return Individual(np.full(size, value))


def population(values, weight=-1.0):
    individuals = [Individual([place], (weight,)) for place in range(len(values))]
    for individual, value in zip(individuals, values, strict=True):
        individual.fitness.values = (value,)
    return individuals


def hashes(count):
    return [int(kernels.random_bits(7, position)) for position in range(count)]


def picks(select, individuals, k=4000):
    chosen = select(individuals, k)
    assert len(chosen) == k
    return Counter(int(individual[0]) for individual in chosen)


@pytest.mark.parametrize("eta", [0.5, 20, 100])
def test_sbx_gives_deaps_children_for_the_same_uniforms(eta, monkeypatch):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 2000)).astype(np.float32)
    ours = [np.empty_like(a), np.empty_like(b)]
    for child, pair in zip(ours, ((a, b), (b, a)), strict=True):
        kernels.cross_sbx(child, *pair, 7, pair[0] is b, eta, -1.0, 1.0)
    draws = []
    for bits in hashes(len(a)):
        draws += [0, ((bits >> 9) + 0.5) / 2**23, 0 if bits & 2 else 1] if bits & 1 else [1]
    monkeypatch.setattr(random, "random", iter(draws).__next__)
    stock = tools.cxSimulatedBinaryBounded(a.tolist(), b.tolist(), eta, -1, 1)
    np.testing.assert_allclose(ours, stock, atol=2e-5)


@pytest.mark.parametrize("eta", [0.5, 20.5, 100])
def test_polynomial_mutation_gives_deaps_mutant_for_the_same_uniforms(eta, monkeypatch):
    start = np.random.default_rng(0).uniform(-1, 3, 2000).astype(np.float32)
    ours = start.copy()
    kernels.mutate(ours, 7, 1.0, kernels.POLYNOMIAL, float(eta), -1.0, 3.0)
    draws = [draw for bits in hashes(len(start)) for draw in (0, ((bits >> 9) + 0.5) / 2**23)]
    monkeypatch.setattr(random, "random", iter(draws).__next__)
    (stock,) = tools.mutPolynomialBounded(start.tolist(), eta, -1, 3, 1.0)
    np.testing.assert_allclose(ours, stock, atol=2e-5)


def test_sbx_and_polynomial_mutation_have_deaps_distributions():
    ours = ops.cx_sbx(filled(0.875), filled(0.25), 2, -1, 1)[0]
    stock = tools.cxSimulatedBinaryBounded([0.875] * 20_000, [0.25] * 20_000, 2, -1, 1)[0]
    assert ks_2samp(list(ours), stock).pvalue > 0.01
    (ours,) = ops.mut_polynomial(filled(0.875), 5, -1, 1, 0.3)
    (stock,) = tools.mutPolynomialBounded([0.875] * 20_000, 5, -1, 1, 0.3)
    assert ks_2samp(list(ours), stock).pvalue > 0.01


@pytest.mark.parametrize(("a", "b"), [(1.005, 0.998), (0.5, 0.5), (1, 1), (-1, 1), (1.001, 1.001)])
def test_parents_at_or_past_the_bounds_give_finite_children_inside(a, b):
    children = [*ops.cx_sbx(filled(a), filled(b), 20.5, -1, 1)]
    children += ops.mut_polynomial(filled(a), 20.5, -1, 1, 1)
    assert all((np.abs(child.genes) <= 1).all() for child in children)


@given(genes, etas, seeds)
def test_bounded_operators_stay_inside(values, eta, seed):
    random.seed(seed)
    a, b = ops.cx_sbx(Individual(values), Individual(values[::-1]), eta, -1, 1)
    ops.mut_polynomial(a, eta, -1, 1, 0.5)
    ops.mut_gaussian(b, 5, 0.5, -1, 1)
    ops.mut_masked(b, 5, 0.5, -1, 1)
    assert np.abs([a, b]).max() <= 1


@given(genes, etas, seeds)
def test_unbounded_sbx_keeps_the_parents_mean(values, eta, seed):
    random.seed(seed)
    a, b = ops.cx_sbx(Individual(values), Individual(values[::-1]), eta)
    tolerance = 1e-5 * (1 + np.abs(a.genes).max())
    np.testing.assert_allclose(a.genes + b.genes, np.add(values, values[::-1]), atol=tolerance)


@given(genes, seeds)
def test_uniform_crossover_only_swaps(values, seed):
    random.seed(seed)
    children = ops.cx_uniform(Individual(values), Individual(values[::-1]))
    np.testing.assert_array_equal(np.sort(children, 0), np.sort([values, values[::-1]], 0))


def test_mutations_have_their_rate_and_shape():
    masked = ops.mut_masked(filled(0, 400_000), 0.001, 0.01)[0].genes
    normal = ops.mut_gaussian(filled(0), 0.5, 1)[0].genes
    assert np.count_nonzero(masked) == pytest.approx(4000, rel=0.05)
    assert kstest(np.flatnonzero(masked) / 400_000, "uniform").pvalue > 0.01
    assert kstest(masked[masked != 0], "uniform", (-0.001, 0.002)).pvalue > 0.01
    assert kstest(normal / 0.5, "norm").pvalue > 0.01
    assert not ops.mut_gaussian(filled(0), 1, 0)[0].genes.any()


@pytest.mark.parametrize("kind", [list, np.array, lambda values: array.array("d", values)])
def test_operators_take_plain_sequences(kind):
    a, b = kind([0.0] * 50), kind([1.0] * 50)
    ops.cx_uniform(a, b)
    assert 0 < sum(a) == 50 - sum(b)
    assert ops.mut_masked(a, 0.1, 1)[0] is a
    assert not set(a) & {0, 1}


def test_unequal_parents_and_wrong_bounds_are_refused():
    with pytest.raises(InputError, match="3 and 2 genes"):
        ops.cx_sbx(filled(0, 3), filled(0, 2))
    with pytest.raises(InputError, match="low < up"):
        ops.mut_polynomial(filled(0), low=1, up=-1)


@pytest.mark.parametrize(
    ("values", "weight"),
    [
        ([0.1, 0.9], -1),
        ([0, 0.9], -1),
        ([-5, -1], -1),
        ([0.9, 0.1], 1),
        ([-1, -5], 1),
        ([1, -1], 1),
    ],
)
def test_roulette_prefers_the_better(values, weight):
    counts = picks(ops.sel_roulette, population(values, weight))
    assert counts[0] > 2 * counts[1] > 0


def test_roulette_is_proportional_and_survives_ties_and_failures():
    assert picks(ops.sel_roulette, population([3, 1], 1))[0] == pytest.approx(3000, rel=0.03)
    assert picks(ops.sel_roulette, population([0, 0]))[0] == pytest.approx(2000, rel=0.05)
    assert set(picks(ops.sel_roulette, population([np.nan, 1, 2]))) == {1, 2}
    assert set(picks(ops.sel_roulette, population([np.nan, np.inf]))) == {0, 1}


def test_tournament_truncation_and_elitism():
    individuals = population([4, 1, 3, 2, 8, 7, 6, 5])
    expected = 4000 * (1 - (7 / 8) ** 3)
    assert picks(ops.sel_tournament, individuals)[1] == pytest.approx(expected, rel=0.06)
    assert picks(ops.sel_truncation, individuals) == {1: 2000, 3: 2000}
    assert [each[0] for each in ops.sel_elitist(individuals, 5, elites=3)[:3]] == [1, 3, 2]


def test_nsga2_selection_puts_failures_last():
    individuals = [Individual([place], (-1.0, -1.0)) for place in range(4)]
    for each, values in zip(individuals, [(np.nan, 0), (1, 2), (2, 1), (3, 3)], strict=True):
        each.fitness.values = values
    assert {each[0] for each in ops.sel_nsga2(individuals, 3)} == {1, 2, 3}
    assert ops.sel_nsga2(individuals, 4)[-1][0] == 0
    counts = picks(ops.sel_crowded, individuals)
    assert counts[0] == 0 < counts[3] < min(counts[1], counts[2])


@given(genes, st.integers(1, 20), st.booleans())
def test_encodings_round_trip(values, bits, gray):
    encoding, values = BitEncoding(bits=bits, gray=gray), np.float32(values)
    snapped = encoding.snap(values)
    assert np.abs(snapped - values.clip(-1, 1)).max() <= 1 / (2**bits - 1) + 3e-7
    np.testing.assert_array_equal(encoding.encode(snapped), encoding.encode(values))


def test_neighbouring_gray_words_differ_in_one_bit():
    words = BitEncoding(low=0, up=255, bits=8, gray=True).encode(np.arange(256, dtype=np.float32))
    assert (np.bitwise_count(words[1:] ^ words[:-1]) == 1).all()


@pytest.mark.parametrize("gray", [False, True])
def test_bit_operators_work_on_bits(gray):
    encoding = BitEncoding(gray=gray)
    first, second = encoding.encode(np.float32([0.3, -0.6]))
    a, b = (encoding.encode(child.genes) for child in cx_bits(filled(0.3), filled(-0.6), encoding))
    assert ((a ^ b == first ^ second) & (a & b == first & second)).all()
    assert np.bitwise_count(a ^ first).mean() == pytest.approx(
        np.bitwise_count(first ^ second) / 2, rel=0.02
    )
    flipped = encoding.encode(mut_flip_bits(filled(0.3), encoding, 0.1)[0].genes) ^ first
    assert np.bitwise_count(flipped).mean() == pytest.approx(1.6, rel=0.03)


@pytest.mark.parametrize(
    ("select", "shares"),
    [
        (ops.sel_roulette, np.array([12, 6, 4, 3]) / 25),
        (ops.sel_tournament, -np.diff((np.arange(4, -1, -1) / 4) ** 3)),
    ],
)
@given(seed=seeds, k=st.integers(1, 200))
def test_even_selection_is_within_one_of_the_average(select, shares, seed, k):
    random.seed(seed)
    counts = picks(partial(select, evenly=True), population([1, 2, 3, 4]), k)
    assert np.abs([counts[place] for place in range(4)] - k * shares).max() < 1


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1), st.integers(1, 30))
def test_nsga2_selection_is_deaps(scores, k):
    individuals = [Individual([place], (-1.0, 1.0)) for place in range(len(scores))]
    for each, values in zip(individuals, scores, strict=True):
        each.fitness.values = values
    assert ops.sel_nsga2(individuals, k) == tools.selNSGA2(individuals, k, nd="log")


def test_clipping_equals_numpys():
    values = np.float32([np.nan, -np.inf, -2, -1, 0.5, 3, 4, np.inf] * 5)
    for bounds in ((-1.0, 3.0), (-np.inf, np.inf)):
        np.testing.assert_array_equal(kernels.clipped(values, *bounds), values.clip(*bounds))
