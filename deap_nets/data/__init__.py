"""Data sets: reading them, splitting them and turning raw inputs into a model's inputs."""
