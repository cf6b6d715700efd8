PYTHON ?= python3
VENV ?= .venv
# What `make test` installs. `make test EXTRAS=test` leaves out torch, and skips the tests that train.
EXTRAS ?= test,train
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.has-base
	$(BIN)/edgenet demo

test: $(VENV)/.has-$(EXTRAS)
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.has-lint,test,train
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(VENV)/.has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
