"""A run: its settings, its loop, its history, its directory and its result."""
