PYTHON ?= python3
BIN := .venv/bin
PACKAGE := -e '.[postgres,web,redis,memcached]'

# The tests and benchmarks start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint run faults bench

# More workers than cores: most tests wait rather than compute.
test: .venv/test.stamp
	$(BIN)/pytest -n 4

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

run: .venv/run.stamp
	$(BIN)/python -m examples.race

faults: .venv/test.stamp
	HOOKCRON_TEST_FAULTS=full $(BIN)/pytest tests/faults

bench: .venv/bench.stamp
	$(BIN)/python -m tests.benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e . gunicorn
	@touch $@

# Dependency groups need pip 25.1.
.venv/test.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet $(PACKAGE) --group test
	@touch $@

.venv/bench.stamp: .venv/test.stamp
	$(BIN)/python -m pip install --quiet --group bench
	@touch $@
