"""The outputs of a module, for a whole population at once."""
