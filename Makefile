# Each target installs what it needs into a virtual environment of its own, one set per interpreter.
#   make test PYTHON=python3.15
#   make soak FELTDB_KILLS=100 FELTDB_SYNC_SEEDS=500:600
#   make bench ARGS="--workloads reads --rounds 1"

PYTHON ?= python3
ARGS ?=
FELTDB_KILLS ?= 1000
FELTDB_SYNC_SEEDS ?= 0:500
FELTDB_HISTORY_FAULTS ?= 200

INTERPRETER := $(shell "$(PYTHON)" -c 'import sys, zlib; sys.version_info >= (3, 14) and \
	print("%s-%08x" % (sys.implementation.cache_tag, zlib.crc32(sys.base_prefix.encode())))')
ifeq ($(INTERPRETER),)
$(error $(PYTHON) is not Python 3.14 or newer. Name one that is: make PYTHON=python3.14)
endif

# The tests start hundreds of processes, which would each compile the library again.
unexport PYTHONDONTWRITEBYTECODE

VENVS := .venvs/$(INTERPRETER)
TARGETS := demo test soak lint docs bench
BIN = $(VENVS)/$@/bin

.PHONY: $(TARGETS)
$(TARGETS): %: $(VENVS)/%/installed

demo:
	$(BIN)/python examples/orders.py

test:
	$(BIN)/python -m pytest -n auto $(ARGS)

# ARGS are the crash simulation's, to replay a seed, so with them it runs alone.
soak:
	$(BIN)/python -m tests.simulation.runner $(ARGS)
ifeq ($(ARGS),)
	FELTDB_KILLS=$(FELTDB_KILLS) FELTDB_SYNC_SEEDS=$(FELTDB_SYNC_SEEDS) FELTDB_SOAK=1 $(BIN)/python -m pytest -n auto \
		tests/integration/test_killed_shared_writer.py tests/sync/test_*simulation.py tests/cli/test_import_export_cities.py
	FELTDB_HISTORY_FAULTS=$(FELTDB_HISTORY_FAULTS) $(BIN)/python -m pytest -rP tests/history
endif

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src tests/programs/typed_sample.py
	$(BIN)/lint-imports

docs:
	$(BIN)/mkdocs build --strict
	$(BIN)/python -m pytest --quiet tests/built_site

bench:
	$(BIN)/python -m benchmarks $(ARGS)

# A target has the dependency group of its name, but demo needs none and soak takes test's.
$(TARGETS:%=$(VENVS)/%/installed): $(VENVS)/%/installed: pyproject.toml
	"$(PYTHON)" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[all]" $(addprefix --group ,$(filter-out demo,$(*:soak=test)))
	touch $@
