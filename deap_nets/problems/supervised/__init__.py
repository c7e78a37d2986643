"""Learning from a data set of inputs and targets."""
