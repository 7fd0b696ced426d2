# make            compile the kernels into a virtual environment, and certify them
# make test       run the tests; those that need an extra skip unless it is installed
# make install    only set up the environment; EXTRAS=export,mpi adds the packages of those extras
# make lint       ruff, mypy and clang-format
# make spec       rewrite the tables that spec/ generates from schemas/

PYTHON ?= python3
VENV ?= .venv
ALL_EXTRAS := test,lint,export,genai,cuda,mpi
# mypy reads the types of every extra.
EXTRAS ?= $(if $(filter lint,$(MAKECMDGOALS)),$(ALL_EXTRAS),test)
# xdist would start the files with the fewest tests last, and those are among the longest.
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

BIN := $(VENV)/bin
comma := ,
PIP_INSTALL := $(BIN)/pip install --disable-pip-version-check $(PIP_ARGS)
# Two steps, so that another extra does not compile the library again.
PACKAGES := $(VENV)/.packages-$(subst $(comma),-,$(EXTRAS))
COMPILED := $(VENV)/.compiled
INSTALLED := $(PACKAGES) $(COMPILED)
# The install is editable, so only what goes into the library calls for a new one.
BUILD_INPUTS := pyproject.toml spec/schema_reader.py spec/expressions.py $(wildcard schemas/*.json) \
	$(shell find custom_ops_cpp schemas/operators -name __pycache__ -prune -o -type f -print)
CPP_FILES = $(shell git ls-files '*.cc' '*.h')

.PHONY: certify test lint spec install clean

certify: $(INSTALLED)
	$(BIN)/moespec certify

# The tests already run in parallel.
test: export OMP_NUM_THREADS := 1
test: export OPENBLAS_NUM_THREADS := 1
test: $(INSTALLED)
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: export PATH := $(abspath $(BIN)):$(PATH)
lint: $(INSTALLED)
	ruff check .
	ruff format --check .
	@clang-format --dry-run --Werror $(CPP_FILES)
	lint-imports --no-cache --no-logo
	mypy

spec: $(INSTALLED)
	$(BIN)/python -m moespec.spec.tables spec

install: $(INSTALLED)

clean:
	rm -rf build dist $(VENV)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("moespec needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(PACKAGES): pyproject.toml | $(BIN)/pip
	$(BIN)/python .ci/requirements.py core $(subst $(comma), ,$(EXTRAS)) >$(VENV)/requirements.txt
	$(PIP_INSTALL) --requirement $(VENV)/requirements.txt
	touch $@

$(COMPILED): $(BUILD_INPUTS) | $(PACKAGES)
	@echo "Compiling the kernels, and installing this checkout into $(VENV)"
	$(PIP_INSTALL) --no-deps --editable .
	touch $@
