"""Five Adam steps on batches of 256 for 50 `head` individuals: batched, and in a loop."""

import peers
import torch
import torch.nn.functional as F
import workloads
from common import create_timer, print_table, time_alternately

import deap_nets as dn

INDIVIDUALS, STEPS, BATCH = 50, 5, 256


def main() -> None:
    workload = workloads.standard()["head"]
    toolbox = dn.make_toolbox(workload.model, workload.data, batch_size=BATCH, bounds=(-1, 1))
    population = toolbox.population(n=INDIVIDUALS)
    refine = dn.lamarckian(toolbox.map, steps=STEPS, lr=1e-3)
    model, (x, y) = workload.model, (part[:BATCH] for part in workload.data.train)
    genomes = [torch.tensor(individual.genes) for individual in population]

    def refine_sequentially() -> None:
        """Do the same work in a loop: refine, clamp, write back and score."""
        for index, genes in enumerate(genomes):
            torch.nn.utils.vector_to_parameters(genes, model.parameters())
            peers.train(model, torch.optim.Adam(model.parameters(), lr=1e-3), [(x, y)] * STEPS)
            with torch.no_grad():
                genomes[index] = torch.nn.utils.parameters_to_vector(model.parameters()).clamp(
                    -1, 1
                )
                F.cross_entropy(model(x), y).item()

    stacked = create_timer(lambda: refine(toolbox.evaluate, population))
    times = time_alternately(
        {"loop": create_timer(refine_sequentially), "stacked": stacked}, rounds=5
    )
    header = ["loop over torch.optim.Adam, ms", "lamarckian, ms", "ratio"]
    print_table(header, [[*times.values(), times["loop"] / times["stacked"]]])


if __name__ == "__main__":
    main()
