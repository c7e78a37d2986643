"""Individuals, and how their genes relate to a model's weights."""
