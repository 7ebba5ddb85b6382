PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORE := $(addprefix tests/test_,$(addsuffix .py,special laws fit_cases location_cases learned_cases bayes credibility))

.PHONY: demo test test-all test-end-to-end test-forms test-core test-install lint docs bench coverage device

demo: $(VENV)/.base
	$(BIN)/jaxbayes fit --config configs/poisson.toml

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-all: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m ""

test-end-to-end: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "end_to_end and not slow"

test-forms: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m forms

test-core: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile $(CORE)

# From the last commit, as a wheel, into an empty environment away from the checkout.
test-install:
	set -e; place=$$(mktemp -d); trap 'rm -rf "$$place"' EXIT; cd "$$place"; $(PYTHON) -m venv env; \
	env/bin/pip install -q --disable-pip-version-check "git+file://$(CURDIR)"; \
	cp -r "$(CURDIR)/configs" .; env/bin/jaxbayes fit --config configs/binomial.toml --out result.csv; \
	test "$$(wc -l < result.csv)" -eq 72

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Any warning fails it, as a broken link does.
docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees docs build/site

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ONLY)

coverage: $(VENV)/.bench
	set -e; for part in coverage coverage_vectors coverage_learned coverage_credibility coverage_shapes coverage_mixed coverage_generalised coverage_decisions; do $(BIN)/python -m bench.$$part; done

# The accuracy checks and the benchmarks that matter on an accelerator, on whichever backend JAX finds.
device: export XLA_PYTHON_CLIENT_PREALLOCATE = false
device: test-core $(VENV)/.bench
	$(BIN)/python -m bench throughput known_prior eight_schools million_groups

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --disable-pip-version-check -e .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q --disable-pip-version-check -e ".[$*]"
	touch $@
