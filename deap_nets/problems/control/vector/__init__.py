"""Policies for Gymnasium vector environments, which step a whole population in one call."""
