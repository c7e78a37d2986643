"""Comparisons of several methods over several seeds and problems."""
