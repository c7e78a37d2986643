"""`python -m deap_nets` is the `deap-nets` command."""

from deap_nets.cli import run

if __name__ == "__main__":
    run()
