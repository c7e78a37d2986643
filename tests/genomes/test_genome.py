import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from deap import tools

from deap_nets import Individual
from deap_nets.genomes.individual import clone
from deap_nets.operators import cx_sbx, cx_uniform, mut_gaussian


def create_scored_individual(genes, *values):
    individual = Individual(genes, (-1.0,) * len(values))
    individual.fitness.values = values
    return individual


CHANGES = {
    "item": lambda child: child.__setitem__(0, 9),
    "genes": lambda child: child.genes.fill(9),
    "array": lambda child: np.asarray(child).fill(9),
    "built-in": lambda child: mut_gaussian(child, 1, 1),
    "stock": lambda child: tools.mutGaussian(child, 0, 1, 1),
    "crossed": lambda child: cx_uniform(child, Individual([7, 7, 7]), 1),
}


@pytest.mark.parametrize("copier", [clone, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changing_a_child_changes_no_other_individual(copier, change):
    parent = create_scored_individual([1, 2, 3], 0.5)
    hall = tools.HallOfFame(1)
    hall.update([parent])
    child, sibling = copier(parent), copier(parent)
    change(child)
    del child.fitness.values
    assert list(child) != [1, 2, 3]
    for other in (parent, sibling, hall[0]):
        assert (list(other), other.fitness.values) == ([1, 2, 3], (0.5,))


def test_writing_to_earlier_genes_changes_neither_clone_nor_child():
    parent = Individual([1, 2, 3])
    genes_view = parent.genes
    duplicate, (child, _) = clone(parent), cx_sbx(clone(parent), parent)
    genes_view[:] = 9
    assert list(duplicate) == list(child) == [1, 2, 3]


def test_slices_copy_so_stock_two_point_crossover_loses_no_gene():
    a, b = tools.cxTwoPoint(Individual(np.zeros(20)), Individual(np.ones(20)))
    assert 0 < sum(a) < 20
    assert (a.genes + b.genes == 1).all()
    assert a.genes.dtype == np.float32


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_a_failed_score_ranks_last_and_enters_no_front(score):
    failed, finite = create_scored_individual([0], score, 0), create_scored_individual([1], 5, 5)
    hall, front = tools.HallOfFame(1), tools.ParetoFront()
    hall.update([failed, finite])
    front.update([failed, finite, failed])
    assert list(hall) == list(front) == tools.selBest([failed, finite], 1) == [finite]


def test_unpickles_in_a_fresh_process_without_a_warning():
    individual = create_scored_individual([1, 2], 0.25)
    individual.age = 3
    code = "import pickle,sys; i=pickle.load(sys.stdin.buffer); print(list(i), i.fitness, i.age)"
    command = [sys.executable, "-W", "error", "-c", code]
    process = subprocess.run(
        command, input=pickle.dumps(individual), capture_output=True, check=True
    )
    assert process.stdout.decode().strip() == "[1.0, 2.0] (0.25,) 3"
