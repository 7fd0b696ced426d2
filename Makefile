# make         build the kernels into a virtual environment, and certify them
# make test    run the tests; those that need an extra skip unless EXTRAS has it
# make lint    ruff, mypy and clang-format
# make spec    rewrite the tables that spec/ generates from schemas/

PYTHON ?= python3
VENV ?= .venv
ALL_EXTRAS := test,lint,export,genai,cuda,mpi
# mypy reads the types of every extra.
EXTRAS ?= $(if $(filter lint,$(MAKECMDGOALS)),$(ALL_EXTRAS),test)
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile

BIN := $(VENV)/bin
comma := ,
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))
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

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing moespec[$(EXTRAS)] into $(VENV) and compiling its kernels"
	$(BIN)/pip install --disable-pip-version-check $(PIP_ARGS) --editable '.[$(EXTRAS)]'
	touch $@
