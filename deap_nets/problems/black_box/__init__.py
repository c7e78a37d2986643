"""Any function of a model as its fitness."""

# Pickles of version 0.3.0 refer to the class by this package's name.
from deap_nets.problems.black_box.box import BlackBox as BlackBox
