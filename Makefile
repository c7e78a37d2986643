PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test lint test-slow test-manual test-hub

demo: .venv/.has-base
	$(BIN)/python -m deap_nets.demo

test: .venv/.has-test
	$(PYTEST)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Long training runs, failures of other processes, and further cases of the quick tests.
test-slow: .venv/.has-test
	$(PYTEST) -m slow

# Every notebook, and every Python example in the README and the docs.
test-manual: .venv/.has-dev .venv/.has-box2d
	$(PYTEST) --dist load -m manual

# Downloads two models from huggingface.co.
test-hub: .venv/.has-test
	$(BIN)/python -m pytest -q -m hub

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The lander's physics has no wheel. It is compiled, with a C++ compiler and a SWIG from PyPI.
.venv/.has-box2d: | $(BIN)/python
	$(BIN)/python -m pip install --quiet swig setuptools
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pip install --quiet --no-build-isolation box2d-py
	touch $@

EXTRAS_test := [test]
EXTRAS_dev := [test,dev]

.venv/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(EXTRAS_$*)"
	touch $@
