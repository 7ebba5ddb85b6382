PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench

demo: $(VENV)/.base
	$(BIN)/jaxbayes fit --config configs/binomial.toml

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m "not slow"

test-all: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ONLY)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --disable-pip-version-check -e .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q --disable-pip-version-check -e ".[$*]"
	touch $@
