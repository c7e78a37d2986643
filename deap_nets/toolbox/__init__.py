"""The DEAP toolbox: its operators, its `evaluate` and its maps."""
