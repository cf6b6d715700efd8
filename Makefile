PYTHON ?= python3
VENV ?= .venv
# What `make test` installs. `make test EXTRAS=test` leaves out torch, and skips the tests that train.
EXTRAS ?= test,train
BIN := $(VENV)/bin
# Some images set it. The tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# For `make bench`: a bundle, and class folders of pictures that it was not built from.
BUNDLE ?= reference
PICTURES ?= cifar10/test

.PHONY: demo test lint bench faults

demo: $(VENV)/.has-base
	$(BIN)/edgenet demo

# Three at a time even on two cores, since fleets spend much of their time waiting.
test: $(VENV)/.has-$(EXTRAS)
	$(BIN)/python -m pytest -n 3 --dist loadfile $(ARGS)

lint: $(VENV)/.has-lint,test,train
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

SEEDS ?= 10000
faults: $(VENV)/.has-base
	$(BIN)/python tests/faults.py $(SEEDS)

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/bench.py "$(BUNDLE)" "$(PICTURES)" $(ARGS)

$(VENV)/.has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
