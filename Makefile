PYTHON ?= python3
BIN := .venv/bin
PACKAGE := -e '.[postgres,web,redis,memcached,apscheduler,import,yaml,opentelemetry,sentry]'
WINDOWS_PACKAGES := .venv-windows/python/Lib/site-packages

# The tests and benchmarks start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick lowest django6 windows lint run faults soak bench

# More workers than cores: most tests wait rather than compute.
test: .venv/test.stamp
	$(BIN)/pytest -n 4 --dist worksteal

# The tests that need no server.
quick: .venv/test.stamp
	$(BIN)/pytest -n 2 -m 'not slow'

# The same at the lowest versions that pyproject.toml allows, and what tries each driver, trigger and web library.
lowest: .venv-lowest/test.stamp
	.venv-lowest/bin/pytest -n 2 -m 'not slow'
	.venv-lowest/bin/pytest -n 4 -m slow tests/locks/test_contract.py tests/test_scheduling.py tests/cli/test_serve.py
	.venv-lowest/bin/pytest -n 3 tests/web/spawn/test_stopping.py -k '(request_limit or reload) and sync or gthread'

# The Django tests on Django 6, without those of single drivers. PYTHON must be 3.12 or later.
django6: .venv-django6/test.stamp
	.venv-django6/bin/pytest -n 3 tests/integrations/django tests/test_private_names.py \
		-k 'django and not (mysql or mariadb or psycopg2 or another_driver or lost_and_timed_out)'

# The race, the quick tests and tests/windows, on a Windows build of Python under Wine. It needs micromamba too.
windows: .venv-windows/test.stamp
	$(BIN)/python -m tests.windows

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

run: .venv/run.stamp
	$(BIN)/python -m examples.race

faults: .venv/test.stamp
	HOOKCRON_TEST_FAULTS=full $(BIN)/pytest -n 4 tests/faults tests/failover tests/occurrences tests/upgrades/test_rollback.py

soak: .venv/test.stamp
	for store in sqlite mariadb mysql postgresql; do $(BIN)/python -m tests.faults.soak $$store || exit; done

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

.venv-lowest/test.stamp: pyproject.toml | .venv/test.stamp
	$(PYTHON) -m venv --clear --without-pip .venv-lowest
	$(BIN)/python tests/support/lowest_versions.py > .venv-lowest/constraints.txt
	$(BIN)/python -m pip --python .venv-lowest/bin/python install --quiet --no-compile --only-binary=:all: \
		--constraint .venv-lowest/constraints.txt $(PACKAGE) --group test
	@touch $@

.venv-django6/test.stamp: pyproject.toml | .venv/test.stamp
	$(PYTHON) -m venv --clear --without-pip .venv-django6
	$(BIN)/python -m pip --python .venv-django6/bin/python install --quiet --no-compile --only-binary=:all: \
		-e '.[postgres,web]' --group django6
	@touch $@

# Python 3.12 aborts under Debian 12's Wine. To Wine the folder lib would hide Lib.
.venv-windows/test.stamp: pyproject.toml | .venv/test.stamp
	rm -rf .venv-windows
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-windows/python --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	rm -rf .venv-windows/python/lib
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $(WINDOWS_PACKAGES) \
		--platform win_amd64 --python-version 3.11 --only-binary=:all: '.[postgres,web,redis,memcached,apscheduler,import,yaml,opentelemetry,sentry]' --group windows
	rm -r $(WINDOWS_PACKAGES)/scheduler
	echo ../../../.. > $(WINDOWS_PACKAGES)/checkout.pth
	@touch $@

.venv/bench.stamp: .venv/test.stamp
	$(BIN)/python -m pip install --quiet --group bench
	@touch $@
