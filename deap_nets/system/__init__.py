"""Utilities for files, memory, devices, random generators and the terminal."""
